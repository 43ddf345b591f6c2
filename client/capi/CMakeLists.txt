add_library(opkiln_library SHARED opkiln.cpp)
target_include_directories(opkiln_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include> $<INSTALL_INTERFACE:include>)
set_target_properties(opkiln_library PROPERTIES OUTPUT_NAME opkiln EXPORT_NAME opkiln SOVERSION 1)
opkiln_guest_library(opkiln_library "opkiln_*" lib)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(opkilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(opkiln.pc.in opkiln.pc @ONLY)

install(TARGETS opkiln_library EXPORT opkiln DESTINATION lib)
install(EXPORT opkiln NAMESPACE opkiln:: FILE opkilnConfig.cmake DESTINATION lib/cmake/opkiln)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/opkilnConfigVersion.cmake DESTINATION lib/cmake/opkiln)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/opkiln.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ../include/opkiln ${PROJECT_SOURCE_DIR}/kernels/include/opkiln DESTINATION include)
