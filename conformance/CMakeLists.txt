# Lets the target include a page's template as a string, by the name NAME.html.inc.
function(step5_embed_page target file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} page)
  get_filename_component(name ${file} NAME)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"html(@page@)html\"" @ONLY)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

# The loops where a check spends its time.
file(GLOB numeric CONFIGURE_DEPENDS oracle/*.cpp port/*.cpp replay/evidence.cpp replay/score.cpp)
list(FILTER numeric EXCLUDE REGEX gemm.cpp)
add_library(step5_numeric OBJECT ${numeric})
target_link_libraries(step5_numeric PRIVATE step5_golden step5_fixtures)

# The judge for gaps. Its arithmetic is in ref_cpu/fp32.
file(GLOB noise CONFIGURE_DEPENDS noise/*.cpp)
add_library(step5_noise OBJECT ${noise})
target_link_libraries(step5_noise PRIVATE step5_golden step5_fixtures OpenMP::OpenMP_CXX)
target_compile_options(step5_noise PRIVATE -O2)

# The rest builds twice as fast with little optimisation, and runs no slower.
file(GLOB sources CONFIGURE_DEPENDS
  *.cpp diagnosis/*.cpp faults/*.cpp profile/*.cpp replay/*.cpp report/*.cpp shards/*.cpp
  suites/*.cpp text/*.cpp weights/*.cpp)
list(REMOVE_ITEM sources ${numeric})
add_library(step5_conformance ${sources} $<TARGET_OBJECTS:step5_numeric>
  $<TARGET_OBJECTS:step5_noise>)
target_link_libraries(step5_conformance PUBLIC step5_golden step5_cuda PRIVATE pugixml::pugixml)
target_include_directories(step5_conformance SYSTEM PRIVATE ${mustache_headers} ${utf8_headers})
step5_embed_page(step5_conformance report/check.html)
target_compile_options(step5_conformance PRIVATE -O1)

set(table "")
file(GLOB profiles CONFIGURE_DEPENDS profile/shipped/*.json)
foreach(file ${profiles})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  get_filename_component(name ${file} NAME_WLE)
  file(READ ${file} profile)
  string(APPEND table "{\"${name}\", R\"json(${profile})json\"},\n")
endforeach()
file(CONFIGURE OUTPUT shipped_profiles.inc CONTENT "@table@" @ONLY)

function(step5_add_gemm name)
  add_library(step5_${name} OBJECT oracle/gemm.cpp)
  target_include_directories(step5_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(step5_${name} PRIVATE Eigen3::Eigen)
  target_compile_definitions(step5_${name} PRIVATE STEP5_GEMM=${name} Eigen=Eigen_${name})
  target_compile_options(step5_${name} PRIVATE -O2 ${ARGN})
  set_target_properties(step5_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(step5_conformance PRIVATE $<TARGET_OBJECTS:step5_${name}>)
endfunction()

step5_add_gemm(portable_gemm)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  step5_add_gemm(avx2_gemm -mavx2 -mfma)
endif()

step5_add_tests(conformance step5_conformance)
if(STEP5_TESTS)
  add_test(NAME stand_in_tokenizer COMMAND test_conformance [stand-in])
  add_test(NAME check_on_device COMMAND test_conformance [device])
  set_tests_properties(stand_in_tokenizer check_on_device PROPERTIES SKIP_RETURN_CODE 77)
endif()

add_subdirectory(vectors)
add_subdirectory(certify)
add_subdirectory(resume)
