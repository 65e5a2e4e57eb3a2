# Two Debian packages. tools/package/build makes them.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "step5 maintainers")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)

set(CPACK_DEBIAN_RUNTIME_PACKAGE_NAME step5)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_RUNTIME_DESCRIPTION
  "The step5 command, which judges ports of the model, with its goldens and manual.")

set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_NAME libstep5-dev)
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEVELOPMENT_DESCRIPTION
  "Static libraries, headers and the CMake package, with the header that writes traces.")
math(EXPR next_fmt "${fmt_VERSION_MAJOR} + 1")
string(JOIN ", " CPACK_DEBIAN_DEVELOPMENT_PACKAGE_DEPENDS
  "step5 (= ${PROJECT_VERSION})" "libfmt-dev (>= ${fmt_VERSION_MAJOR})" "libfmt-dev (<< ${next_fmt})"
  "libpcre2-dev (>= 10.42)" libpugixml-dev
  "libxxhash-dev (>= 0.8)" "nlohmann-json3-dev (>= 3.11)" pkg-config)
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_RECOMMENDS "cmake (>= 3.25), g++")

include(CPack)
