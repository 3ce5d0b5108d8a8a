# The headers, both libraries, a CMake package and a pkg-config file. None holds the prefix's path.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME fp8rt)

install(TARGETS fp8rt fp8rt_static EXPORT fp8rt-targets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/fp8rt.h include/fp8rt.hpp TYPE INCLUDE)
install(DIRECTORY include/fp8rt TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fp8rt)
install(EXPORT fp8rt-targets NAMESPACE fp8rt:: DESTINATION ${package_folder})
write_basic_package_version_file(fp8rt-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/fp8rt-config.cmake ${PROJECT_BINARY_DIR}/fp8rt-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH prefix_to_libraries ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_headers ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
string(REGEX REPLACE "[^/]+" ".." pc_to_prefix ${prefix_to_libraries}/pkgconfig)
list(TRANSFORM runtime_libraries PREPEND -l OUTPUT_VARIABLE pc_runtime_libraries)
list(JOIN pc_runtime_libraries " " pc_runtime_libraries)
configure_file(cmake/fp8rt.pc.in fp8rt.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fp8rt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
