add_library(step5_trace INTERFACE)
add_library(step5::trace ALIAS step5_trace)
target_include_directories(step5_trace INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/c)

add_subdirectory(llama_cpp)
if(STEP5_TESTS)
  add_subdirectory(example)
endif()
