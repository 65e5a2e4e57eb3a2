# step5-llama: stock llama.cpp as a port. It is built only if STEP5_LLAMA names an installation.
set(STEP5_LLAMA "" CACHE PATH "Where llama.cpp is installed, such as a conda environment")
if(NOT STEP5_LLAMA)
  return()
endif()

find_path(llama_headers llama.h PATHS ${STEP5_LLAMA}/include NO_DEFAULT_PATH NO_CACHE REQUIRED)
add_executable(step5-llama conversion.cpp main.cpp session.cpp)
find_library(llama_library llama PATHS ${STEP5_LLAMA} PATH_SUFFIXES lib lib64
  NO_DEFAULT_PATH NO_CACHE REQUIRED)
get_filename_component(llama_folder ${llama_library} DIRECTORY)
foreach(name llama ggml ggml-base)
  target_link_libraries(step5-llama PRIVATE ${llama_folder}/lib${name}.so)
endforeach()
target_link_libraries(step5-llama PRIVATE step5_certify step5_trace CLI11::CLI11 PkgConfig::xxhash)
# After the system's, since an environment may hold other versions of our libraries' headers.
target_compile_options(step5-llama PRIVATE -O0 "SHELL:-idirafter ${llama_headers}")
# It may need a newer C++ runtime than ours, which lies beside it.
target_link_options(step5-llama PRIVATE LINKER:--allow-shlib-undefined)
target_link_options(step5-llama PRIVATE LINKER:-rpath,${llama_folder})
set_target_properties(step5-llama PROPERTIES SKIP_BUILD_RPATH ON)
install(TARGETS step5-llama COMPONENT runtime)

if(STEP5_TESTS)
  add_test(NAME llama_cpp_slow
    COMMAND ${PROJECT_BINARY_DIR}/venv/bin/python -B -m pytest -q
            ${PROJECT_SOURCE_DIR}/tools/adapters/tests/slow_llama_cpp.py)
  set_tests_properties(llama_cpp_slow
    PROPERTIES ENVIRONMENT STEP5=$<TARGET_FILE:step5> LABELS slow TIMEOUT 14400)
endif()
