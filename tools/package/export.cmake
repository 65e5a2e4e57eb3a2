# The CMake package. Its targets are step5::NAME for each library step5_NAME.

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/step5)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/step5)

# Installs a library and those of the project that it links.
function(step5_export library set)
  get_target_property(done ${library} EXPORT_NAME)
  if(done)
    return()
  endif()
  string(REPLACE step5_ "" name ${library})
  set_target_properties(${library} PROPERTIES EXPORT_NAME ${name})
  get_target_property(folders ${library} INTERFACE_INCLUDE_DIRECTORIES)
  if(folders)
    set_target_properties(${library} PROPERTIES
      INTERFACE_INCLUDE_DIRECTORIES "$<BUILD_INTERFACE:${folders}>")
  endif()
  install(TARGETS ${library} EXPORT ${set} ARCHIVE COMPONENT development
    INCLUDES DESTINATION ${header_dir} ${CMAKE_INSTALL_INCLUDEDIR})

  get_target_property(links ${library} INTERFACE_LINK_LIBRARIES)
  string(REGEX MATCHALL "step5_[a-z0-9_]+" links "${links}")
  foreach(link ${links})
    step5_export(${link} ${set})
  endforeach()
endfunction()

# The header for traces is a set of its own, so that finding it needs nothing else.
step5_export(step5_trace step5-trace)
install(FILES ../adapters/c/step5_trace.h DESTINATION ${header_dir} COMPONENT development)
install(DIRECTORY ../adapters/example/
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/example-port COMPONENT development)

target_compile_features(step5_cpu INTERFACE cxx_std_20)
step5_export(step5_conformance step5-libraries)
step5_export(step5_vectors step5-libraries)

# An installed header is the source of its name, if there still is one, and then the file of that
# name in released/, which keeps the names and paths that programs may have been written with.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS headers.txt)
file(STRINGS headers.txt entries REGEX "^[a-z]")
foreach(entry ${entries})
  string(REGEX REPLACE "^[a-z]+ " "" header ${entry})
  set(source ${PROJECT_SOURCE_DIR}/${header})
  set(old_names ${CMAKE_CURRENT_SOURCE_DIR}/released/${header})
  if(entry MATCHES "^public")
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/include/step5/${header})
  elseif(EXISTS ${old_names})
    set(text "#pragma once\n")
    if(EXISTS ${source})
      file(READ ${source} text)
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    endif()
    file(READ ${old_names} more)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${old_names})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/headers/${header})
    file(CONFIGURE OUTPUT ${source} CONTENT "@text@\n@more@" @ONLY)
  endif()
  get_filename_component(folder ${header} DIRECTORY)
  install(FILES ${source} DESTINATION ${header_dir}/${folder} COMPONENT development)
endforeach()
install(FILES headers.txt DESTINATION ${header_dir} COMPONENT development)

# A user without a matching CUDA Toolkit links this stand-in for the cuda back end.
set(cuda_version "")
if(TARGET step5_kernels)
  get_directory_property(cuda_version DIRECTORY ${PROJECT_SOURCE_DIR}/ref_cuda
    DEFINITION CUDAToolkit_VERSION)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version ${cuda_version})
  add_library(step5_cuda_absent ${PROJECT_SOURCE_DIR}/ref_cuda/absent.cpp)
  target_link_libraries(step5_cuda_absent PUBLIC step5_fixtures)
  target_compile_options(step5_cuda_absent PRIVATE -O0)
  target_compile_definitions(step5_cuda_absent PRIVATE STEP5_NO_CUDA="no CUDA Toolkit was linked")
  add_dependencies(step5 step5_cuda_absent)  # so that tools/run builds all that is installed
  step5_export(step5_cuda_absent step5-libraries)
endif()

foreach(set step5-trace step5-libraries)
  install(EXPORT ${set} NAMESPACE step5:: DESTINATION ${package_dir} COMPONENT development)
endforeach()
include(CMakePackageConfigHelpers)
configure_file(step5Config.cmake.in step5Config.cmake @ONLY)
write_basic_package_version_file(step5ConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  ${CMAKE_CURRENT_BINARY_DIR}/step5Config.cmake ${CMAKE_CURRENT_BINARY_DIR}/step5ConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT development)
