file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(step5_converter ${sources})
target_link_libraries(step5_converter PUBLIC step5_fixtures step5_golden)
target_compile_options(step5_converter PRIVATE -O0)
set_source_files_properties(quantizer.cpp PROPERTIES COMPILE_OPTIONS -O3)  # the only hot code
