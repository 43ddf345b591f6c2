# Everything that the `opkiln` command is made of, as a library for it and the tests.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/daemon/(worker/|nvrtc/|cli/main.cpp)")
add_library(opkiln_daemon STATIC ${sources})
opkiln_unite_folders(opkiln_daemon)
target_link_libraries(opkiln_daemon PUBLIC opkiln_cache opkiln_runtime nlohmann_json::nlohmann_json)

add_executable(opkiln_command cli/main.cpp)
target_link_libraries(opkiln_command PRIVATE opkiln_daemon CLI11::CLI11)
set_target_properties(opkiln_command PROPERTIES OUTPUT_NAME opkiln
                      RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/bin)
install(TARGETS opkiln_command DESTINATION bin)

foreach(script ray_driver.py ray_task.py)
  configure_file(executors/${script} ${OPKILN_STAGE}/share/opkiln/${script} COPYONLY)
  install(FILES executors/${script} DESTINATION share/opkiln)
endforeach()

add_subdirectory(nvrtc)
add_subdirectory(worker)

set(compat ${CMAKE_CURRENT_SOURCE_DIR}/recipes/command/compat)
opkiln_stage_links(stage_compat ${compat} ${OPKILN_STAGE}/share/opkiln/compat)
install(DIRECTORY ${compat} DESTINATION share/opkiln)
