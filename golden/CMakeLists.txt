add_library(step5_golden
  digest.cpp hash.cpp images.cpp raw_taps.cpp recorder.cpp token_file.cpp
  trace.cpp trace_files.cpp trace_layout.cpp)
target_link_libraries(step5_golden PUBLIC step5_cpu step5_fixtures PRIVATE PkgConfig::xxhash)
target_include_directories(step5_golden SYSTEM PRIVATE ${utf8_headers})

step5_add_tests(golden step5_golden step5_fixtures)

add_subdirectory(import)
add_subdirectory(converter)
