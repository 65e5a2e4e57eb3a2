file(GLOB sources CONFIGURE_DEPENDS *.cpp cases/*.cpp)
add_library(step5_vectors ${sources})
target_link_libraries(step5_vectors PUBLIC step5_conformance)
target_compile_options(step5_vectors PRIVATE -O1)  # the time goes into the oracle

step5_add_tests(vectors step5_vectors)
if(STEP5_TESTS)
  target_compile_options(test_vectors PRIVATE -O1)  # these tests hold kernels
  add_test(NAME vectors_slow COMMAND test_vectors [slow])
  set_tests_properties(vectors_slow PROPERTIES LABELS slow TIMEOUT 14400)
endif()
