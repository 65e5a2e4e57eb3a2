# Builds alone, against an installed step5, and as a part of step5's own tree.
cmake_minimum_required(VERSION 3.25)
project(step5_example_port LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(step5 REQUIRED COMPONENTS trace)
  find_package(nlohmann_json 3.11 REQUIRED)
endif()

add_executable(example_port port.cpp)
target_compile_features(example_port PRIVATE cxx_std_20)
target_compile_options(example_port PRIVATE -O2 -fopenmp-simd)
target_link_libraries(example_port PRIVATE step5::trace nlohmann_json::nlohmann_json)
