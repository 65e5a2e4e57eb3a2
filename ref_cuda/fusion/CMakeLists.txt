# Built and tested with or without nvcc.
add_library(step5_fusion OBJECT fusion.cpp)
target_link_libraries(step5_fusion PRIVATE step5_cpu)

step5_add_tests(fusion step5_fusion step5_fixtures)
