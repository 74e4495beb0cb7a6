# Nothing that is installed names the prefix, so the tree may be moved afterwards.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_custom_target(weightsync_product)
add_dependencies(weightsync_product weightsync weightsync_shared weightsync_static)

install(TARGETS weightsync)
install(TARGETS weightsync_shared weightsync_static EXPORT libraries
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/weightsync TYPE INCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/weightsync)
install(EXPORT libraries NAMESPACE weightsync:: FILE weightsyncConfig.cmake DESTINATION ${package})
write_basic_package_version_file(weightsyncConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/weightsyncConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH libdir_to_includedir ${CMAKE_INSTALL_FULL_LIBDIR}
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN WEIGHTSYNC_STATIC_FLAGS " " static_flags)
configure_file(cmake/weightsync.pc.in weightsync.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/weightsync.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
