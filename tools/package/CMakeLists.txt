# What `cmake --install` and CPack deliver: the component `runtime` is the program with its data,
# and `development` the libraries, headers and CMake package.

install(TARGETS step5 COMPONENT runtime)
foreach(folder golden/vendor golden/digests golden/import/maps tools/peers tools/adapters/outside)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/
    DESTINATION ${CMAKE_INSTALL_DATADIR}/step5/${folder} COMPONENT runtime
    PATTERN __pycache__ EXCLUDE)
endforeach()
# As in the source tree, so that their links work.
install(FILES ${PROJECT_SOURCE_DIR}/README.md TYPE DOC COMPONENT runtime)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC COMPONENT runtime)
install(FILES ${PROJECT_SOURCE_DIR}/golden/README.md
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/golden COMPONENT runtime)

if(SKBUILD)  # pyproject.toml puts all of the above inside this package
  install(DIRECTORY ../adapters/python/step5_port DESTINATION ${SKBUILD_PLATLIB_DIR}
    COMPONENT python PATTERN __pycache__ EXCLUDE)
endif()


include(export.cmake)
include(deb.cmake)
