add_library(step5_certify INTERFACE)
