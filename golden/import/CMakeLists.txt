add_library(step5_import INTERFACE)
