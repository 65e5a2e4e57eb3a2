add_subdirectory(fusion)

include(toolkit.cmake)
if(no_cuda)
  message(NOTICE "Building without the cuda back end: ${no_cuda}")
  add_library(step5_cuda absent.cpp)
  target_compile_definitions(step5_cuda PRIVATE STEP5_NO_CUDA="${no_cuda}")
  target_link_libraries(step5_cuda PUBLIC step5_fixtures)
  if(STEP5_TESTS)
    add_test(NAME ref_cuda COMMAND sh -c "echo 'skipped: built without CUDA'; exit 77")
    set_tests_properties(ref_cuda PROPERTIES SKIP_RETURN_CODE 77)
  endif()
  return()
endif()

enable_language(CUDA)
# For a project that asks for 3.25, Debian 12's CMake marks nvToolsExt as deprecated, and fails
# because CUDA 13 lacks it.
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit 12 REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's CMake does not know nvcc's flag for C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernels/*.cu)
add_library(step5_kernels OBJECT ${kernels})
target_include_directories(step5_kernels PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(step5_kernels PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON UNITY_BUILD OFF)
# Correctly rounded operations only, and no fused multiply-add that the source does not ask for.
target_compile_options(step5_kernels PRIVATE
  -fmad=false -ftz=false -prec-div=true -prec-sqrt=true -Xcompiler=-ffp-contract=off
  --extended-lambda)

# The objects are listed as plain files, so that programs elsewhere link as ordinary C++.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS bench/*.cpp engine/*.cpp kernels/*.cpp memory/*.cpp)
add_library(step5_cuda $<TARGET_OBJECTS:step5_kernels> $<TARGET_OBJECTS:step5_fusion> ${sources})
set_target_properties(step5_cuda PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(step5_cuda PUBLIC step5_fixtures PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

step5_add_tests(ref_cuda step5_cuda CUDA::cudart_static)
# It includes Catch2 with other settings, so it cannot share a unit with the rest.
set_source_files_properties(tests/support.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
