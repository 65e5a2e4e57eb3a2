add_library(step5_golden
  digest.cpp hash.cpp raw_taps.cpp recorder.cpp token_file.cpp
  trace.cpp trace_files.cpp trace_layout.cpp)
target_link_libraries(step5_golden PUBLIC step5_cpu PRIVATE PkgConfig::xxhash)

add_subdirectory(import)
