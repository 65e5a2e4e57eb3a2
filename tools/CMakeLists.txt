add_library(step5_eigen_peer OBJECT bench/eigen_peer.cpp)
target_include_directories(step5_eigen_peer PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(step5_eigen_peer PRIVATE Eigen3::Eigen)
target_compile_definitions(step5_eigen_peer PRIVATE Eigen=Eigen_peer)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(step5_eigen_peer PRIVATE -mavx2 -mfma)
endif()

file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp commands/*.cpp)
add_executable(step5 main.cpp bench/bench.cpp ${sources})
target_link_libraries(step5 PRIVATE step5_conformance step5_eigen_peer CLI11::CLI11)
target_compile_definitions(step5 PRIVATE
  STEP5_VERSION="${PROJECT_VERSION}" STEP5_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(step5 PRIVATE -O0)  # nothing here is hot
