file(GLOB sources CONFIGURE_DEPENDS protocol/*.cpp suite/*.cpp bisect/*.cpp)
add_library(step5_certify ${sources})
target_link_libraries(step5_certify PUBLIC step5_conformance step5_vectors PRIVATE PkgConfig::xxhash)
target_compile_definitions(step5_certify PRIVATE STEP5_VERSION="${PROJECT_VERSION}")
target_compile_options(step5_certify PRIVATE -O0)  # the work is done by the port and the checker
