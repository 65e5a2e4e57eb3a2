file(GLOB sources CONFIGURE_DEPENDS
  base/*.cpp formats/*.cpp checkpoint/*.cpp model/*.cpp scalar/*.cpp vector/*.cpp fp32/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(panel|strip)\\.cpp$")  # built below, for each instruction set
add_library(step5_cpu ${sources})
target_include_directories(step5_cpu
  PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tools/package/include)
target_link_libraries(step5_cpu
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE OpenMP::OpenMP_CXX)

# A fused multiply-add that the source does not ask for would change the bits. The other two flags
# change no value; they only let loops over floats be vectorised.
set(exact_arithmetic -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_compile_options(step5_cpu PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${exact_arithmetic}>")

function(step5_add_panel_kernel name)
  add_library(step5_${name} OBJECT vector/panel.cpp fp32/strip.cpp)
  target_include_directories(step5_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(step5_${name} PRIVATE STEP5_KERNEL=${name})
  target_compile_options(step5_${name} PRIVATE ${exact_arithmetic} ${ARGN})
  set_target_properties(step5_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(step5_cpu PRIVATE $<TARGET_OBJECTS:step5_${name}>)
endfunction()

step5_add_panel_kernel(portable_kernel)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  step5_add_panel_kernel(avx2_kernel -mavx2 -mfma)
  step5_add_panel_kernel(avx512_kernel -mavx512bw -mavx512vl -mfma)
endif()

file(GLOB text_sources CONFIGURE_DEPENDS text/*.cpp)
add_library(step5_text ${text_sources})
target_link_libraries(step5_text PUBLIC step5_cpu PRIVATE PkgConfig::pcre2)
target_include_directories(step5_text SYSTEM PRIVATE ${utf8_headers})
target_compile_options(step5_text PRIVATE -O2)

step5_add_tests(ref_cpu step5_fixtures)
