target_sources(step5_golden PRIVATE npy.cpp)  # token files use it too

add_library(step5_import INTERFACE)
