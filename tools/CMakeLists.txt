add_library(step5_eigen_peer OBJECT bench/eigen_peer.cpp)
target_include_directories(step5_eigen_peer PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(step5_eigen_peer PRIVATE Eigen3::Eigen)
target_compile_definitions(step5_eigen_peer PRIVATE Eigen=Eigen_peer)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(step5_eigen_peer PRIVATE -mavx2 -mfma)
endif()

file(GLOB sources CONFIGURE_DEPENDS bench/*.cpp cli/*.cpp commands/*.cpp)
list(FILTER sources EXCLUDE REGEX "/eigen_peer[.]cpp$")
add_executable(step5 main.cpp ${sources})
target_link_libraries(step5 PRIVATE
  step5_certify step5_conformance step5_converter step5_import step5_resume step5_vectors
  step5_eigen_peer CLI11::CLI11)
file(RELATIVE_PATH data_from_program
  ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/step5)
target_compile_definitions(step5 PRIVATE STEP5_VERSION="${PROJECT_VERSION}"
  STEP5_SOURCE_DIR="${PROJECT_SOURCE_DIR}" STEP5_DATA_FROM_PROGRAM="${data_from_program}")
target_compile_options(step5 PRIVATE -O0)  # nothing here is hot

if(STEP5_TESTS)
  add_test(NAME conform COMMAND step5 conform)
  # tools/test makes this Python environment. The two halves run side by side.
  set(pytest ${PROJECT_BINARY_DIR}/venv/bin/python -B -m pytest -q -rs)
  add_test(NAME command_line COMMAND ${pytest} ref_cpu fixtures ref_cuda golden tools)
  add_test(NAME command_line_checker COMMAND ${pytest} conformance)
  set_tests_properties(command_line command_line_checker PROPERTIES
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} ENVIRONMENT STEP5=$<TARGET_FILE:step5> COST 100)

  add_test(NAME conform_slow COMMAND step5 conform --slow)
  add_test(NAME matrix_on_mini COMMAND step5 matrix)
  add_test(NAME correct_runs_on_mini COMMAND step5 matrix --correct-runs 200)
  add_test(NAME wheel_and_tutorial_slow COMMAND ${pytest} tools/package/tests/slow_wheel.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(conform_slow matrix_on_mini correct_runs_on_mini wheel_and_tutorial_slow
    PROPERTIES LABELS slow TIMEOUT 14400)
endif()

add_subdirectory(adapters)
add_subdirectory(fuzz EXCLUDE_FROM_ALL)
add_subdirectory(package)
