add_library(step5_cuda absent.cpp)
target_link_libraries(step5_cuda PUBLIC step5_fixtures)
