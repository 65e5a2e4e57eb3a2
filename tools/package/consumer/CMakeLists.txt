# A project outside step5's tree, which the tests build against an installed step5.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(step5 0.1 REQUIRED)
message(STATUS "step5_CUDA is ${step5_CUDA}")

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE step5::vectors)
