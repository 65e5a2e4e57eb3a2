file(GLOB sources CONFIGURE_DEPENDS *.cpp oracle/*.cpp replay/*.cpp report/*.cpp port/*.cpp suites/*.cpp
  text/*.cpp)
list(FILTER sources EXCLUDE REGEX gemm.cpp)
add_library(step5_conformance ${sources})
target_link_libraries(step5_conformance PUBLIC step5_golden step5_cuda)

# Only the oracle's loops repay optimisation; the rest builds twice as fast without it.
list(FILTER sources EXCLUDE REGEX "/(oracle|port)/|score.cpp|evidence.cpp")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)

function(step5_add_gemm name)
  add_library(step5_${name} OBJECT oracle/gemm.cpp)
  target_include_directories(step5_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(step5_${name} PRIVATE Eigen3::Eigen)
  target_compile_definitions(step5_${name} PRIVATE STEP5_GEMM=${name} Eigen=Eigen_${name})
  target_compile_options(step5_${name} PRIVATE -O2 ${ARGN})
  target_sources(step5_conformance PRIVATE $<TARGET_OBJECTS:step5_${name}>)
endfunction()

step5_add_gemm(portable_gemm)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  step5_add_gemm(avx2_gemm -mavx2 -mfma)
endif()

step5_add_tests(conformance step5_conformance)
