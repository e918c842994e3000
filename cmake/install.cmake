# The installed tree can be moved: its parts find one another by relative paths, which are fixed.
# Libraries outside it, such as a site's MPI, are found where they were at the build.

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
set(programs shardpress shardpress_api)
if(TARGET shardpress_cuda)
  list(APPEND programs shardpress_cuda)
  install(TARGETS shardpress_cuda DESTINATION lib/shardpress COMPONENT cuda)
endif()
set_target_properties(${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_property(TARGET shardpress shardpress_api APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib/shardpress)
# A linker does not follow that path to what the fetched libraries need themselves.
target_link_options(shardpress_api INTERFACE
  $<INSTALL_INTERFACE:LINKER:-rpath-link=$<INSTALL_PREFIX>/lib/shardpress>)

install(TARGETS shardpress DESTINATION bin)
install(TARGETS shardpress_api EXPORT shardpress DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/shardpress-ids DESTINATION bin)
install(DIRECTORY python/shardpress_ids DESTINATION lib/shardpress PATTERN __pycache__ EXCLUDE)
install(DIRECTORY jobs slurm DESTINATION share/shardpress USE_SOURCE_PERMISSIONS)
install(PROGRAMS scripts/generate_model.py DESTINATION share/shardpress/scripts)
install(DIRECTORY scripts/generator DESTINATION share/shardpress/scripts PATTERN __pycache__ EXCLUDE)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION share/doc/shardpress)
install(DIRECTORY docs DESTINATION share/doc/shardpress)
install(FILES ${PROJECT_BINARY_DIR}/shardpress.1 DESTINATION share/man/man1)
install(FILES ${PROJECT_BINARY_DIR}/shardpress.bash DESTINATION share/bash-completion/completions
        RENAME shardpress)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(shardpress-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT shardpress NAMESPACE shardpress:: FILE shardpress-targets.cmake
        DESTINATION lib/cmake/shardpress)
install(FILES cmake/shardpress-config.cmake ${PROJECT_BINARY_DIR}/shardpress-config-version.cmake
        DESTINATION lib/cmake/shardpress)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The shardpress project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Quantizes, prunes and converts language-model checkpoints with MPI")
set(CPACK_PACKAGE_DESCRIPTION "Each rank calibrates its own shard on a GPU or on its cores.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME shardpress)
set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS python3)
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
# Sites get CUDA's libraries in many ways, so the module's package names none of them.
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "shardpress (= ${PROJECT_VERSION})")
include(CPack)
