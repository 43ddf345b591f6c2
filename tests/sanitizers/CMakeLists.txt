# For the build folders of test_sanitizers.py, which gives the compiler its flags.

add_library(sanitizer_options OBJECT options.c)
target_compile_definitions(sanitizer_options PRIVATE REPORTS="${PROJECT_BINARY_DIR}/reports")

add_custom_target(sanitized)
foreach(program opkiln_command cache_tests client_tests daemon_tests library_checks)
  target_link_libraries(${program} PRIVATE sanitizer_options)
  add_dependencies(sanitized ${program})
endforeach()
