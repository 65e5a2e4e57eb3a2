file(GLOB sources CONFIGURE_DEPENDS protocol/*.cpp server/*.cpp suite/*.cpp bisect/*.cpp)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)
add_library(step5_certify ${sources})
target_link_libraries(step5_certify PUBLIC step5_conformance step5_vectors
  PRIVATE step5_converter PkgConfig::httplib PkgConfig::xxhash)
step5_embed_page(step5_certify suite/certificate.html)
target_compile_definitions(step5_certify PRIVATE STEP5_VERSION="${PROJECT_VERSION}")
target_compile_options(step5_certify PRIVATE -O0)  # the work is done by the port and the checker

if(STEP5_TESTS)
  # Its quick tests are among those of the command line.
  foreach(name certify bisect serving server)
    add_test(NAME ${name}_slow
      COMMAND ${PROJECT_BINARY_DIR}/venv/bin/python -B -m pytest -q -s
              ${CMAKE_CURRENT_SOURCE_DIR}/tests/slow_${name}.py)
    set_tests_properties(${name}_slow
      PROPERTIES ENVIRONMENT STEP5=$<TARGET_FILE:step5> LABELS slow TIMEOUT 14400)
  endforeach()
endif()
