add_library(step5_conformance backends.cpp)
target_link_libraries(step5_conformance PUBLIC step5_golden step5_cuda PRIVATE Eigen3::Eigen)

step5_add_tests(conformance step5_conformance)
