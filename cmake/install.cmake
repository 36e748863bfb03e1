# `cmake --install`: the libraries, their public headers, and a package for `find_package(switchglu)`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/switchglu)

# The library is static, so whoever links it links these too.
target_link_libraries(switchglu INTERFACE
  "$<INSTALL_INTERFACE:$<LINK_ONLY:fmt::fmt>;$<LINK_ONLY:OpenMP::OpenMP_CXX>>")
if(SWITCHGLU_WITH_CUDA)
  target_link_libraries(switchglu INTERFACE $<INSTALL_INTERFACE:$<LINK_ONLY:CUDA::cudart_static>>)
endif()

install(TARGETS switchglu EXPORT switchglu-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS switchglu_c)
install(DIRECTORY include/switchglu TYPE INCLUDE)
install(EXPORT switchglu-targets NAMESPACE switchglu:: DESTINATION ${package_dir})

configure_package_config_file(cmake/switchglu-config.cmake.in switchglu-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(switchglu-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/switchglu-config.cmake
              ${PROJECT_BINARY_DIR}/switchglu-config-version.cmake
        DESTINATION ${package_dir})
