file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(step5_resume ${sources})
target_link_libraries(step5_resume PUBLIC step5_conformance step5_converter)
target_compile_options(step5_resume PRIVATE -O0)
