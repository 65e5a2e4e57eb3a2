# Only the sanitized builds compile this folder. The others list it, so that clang-tidy reads it.
add_library(step5_fuzz_targets checkpoints.cpp others.cpp ports.cpp progress.cpp target.cpp
  foreign_files.cpp text.cpp traces.cpp mutator.cpp)
target_link_libraries(step5_fuzz_targets PUBLIC step5_certify step5_import step5_resume PkgConfig::zip)
target_compile_definitions(step5_fuzz_targets PRIVATE STEP5_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(step5_fuzz_targets PRIVATE -O0)

if(STEP5_FUZZ)
  # The mutator is not under test, and its coverage would be noise.
  set_source_files_properties(mutator.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=all")
  set_target_properties(step5_fuzz_targets PROPERTIES UNITY_BUILD OFF)
  foreach(name safetensors config shard_index trace tokenizer tool_calls port_reply progress
      torch_file gguf server_reply profile job others)
    add_executable(fuzz_${name} libfuzzer.cpp)
    target_compile_definitions(fuzz_${name} PRIVATE STEP5_TARGET=${name})
    target_link_libraries(fuzz_${name} PRIVATE step5_fuzz_targets -fsanitize=fuzzer)
  endforeach()
else()
  add_library(step5_fuzz_entry OBJECT libfuzzer.cpp)  # compiled, and never linked
  target_compile_definitions(step5_fuzz_entry PRIVATE STEP5_TARGET=config)
  target_link_libraries(step5_fuzz_entry PRIVATE step5_cpu)
  add_dependencies(step5_fuzz_targets step5_fuzz_entry)
endif()

step5_add_tests(fuzz step5_fuzz_targets)
if(STEP5_TESTS AND NOT STEP5_SANITIZE)
  set_tests_properties(fuzz PROPERTIES DISABLED ON)  # tools/sanitize runs it
endif()
