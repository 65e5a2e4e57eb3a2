# Written against release 0.1. Do not bring it up to date.
cmake_minimum_required(VERSION 3.25)
project(first_release LANGUAGES CXX)

find_package(step5 0.1 REQUIRED)

add_executable(first_release main.cpp)
target_include_directories(first_release PRIVATE ${PROJECT_BINARY_DIR})  # for all_headers.hpp
target_link_libraries(first_release PRIVATE step5::vectors step5::conformance)
