target_sources(step5_golden PRIVATE npy.cpp)  # token files use it too

add_library(step5_import
  assembly.cpp block.cpp dump.cpp import.cpp map.cpp name_pattern.cpp pickle.cpp plan.cpp
  torch_file.cpp whole_tap.cpp)
target_link_libraries(step5_import PUBLIC step5_golden PRIVATE PkgConfig::zip)
target_compile_options(step5_import PRIVATE -O1)
