# For the build folders of test_sanitizers.py, which gives the compiler its flags.

# A folder compiles as one unit, in a fraction of the time.
foreach(target opkiln_cache opkiln_wire opkiln_runtime opkiln_daemon client_tests daemon_tests)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endforeach()

add_library(sanitizer_options OBJECT options.c)
target_compile_definitions(sanitizer_options PRIVATE REPORTS="${PROJECT_BINARY_DIR}/reports")

add_custom_target(sanitized)
foreach(program opkiln_command cache_tests client_tests daemon_tests library_checks)
  target_link_libraries(${program} PRIVATE sanitizer_options)
  add_dependencies(sanitized ${program})
endforeach()
