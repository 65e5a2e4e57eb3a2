add_library(step5_vectors INTERFACE)
