add_library(opkiln_catch_main STATIC support/catch_main.cpp)
target_compile_options(opkiln_catch_main PUBLIC -O0)
find_package(Catch2 REQUIRED)
target_link_libraries(opkiln_catch_main PUBLIC Catch2::Catch2)

# A Catch2 program from a folder's *_test.cpp. test_cpp_suites.py runs them all.
function(opkiln_suite folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  if(sources)
    add_executable(${folder}_tests ${sources})
    opkiln_unite_folders(${folder}_tests)
    target_link_libraries(${folder}_tests PRIVATE opkiln_catch_main ${ARGN})
    # Inside the staged installation, where the code under test looks for its parts.
    set_target_properties(${folder}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/tests)
  endif()
endfunction()

opkiln_suite(cache opkiln_cache SQLite::SQLite3)
opkiln_stage_links(stage_fixtures ${CMAKE_CURRENT_SOURCE_DIR}/cache/fixtures
                   ${OPKILN_STAGE}/tests/fixtures)
add_dependencies(cache_tests stage_fixtures)
target_link_options(cache_tests PRIVATE LINKER:--wrap=open)  # To inject NFS's errors.
opkiln_suite(client opkiln_runtime)
opkiln_suite(daemon opkiln_daemon)

add_executable(library_checks client/library_checks.cpp)
target_link_libraries(library_checks PRIVATE opkiln_catch_main opkiln_library)
set_target_properties(library_checks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/tests)

if(CMAKE_BUILD_TYPE STREQUAL Sanitized)
  add_subdirectory(sanitizers)
  return()
endif()
add_subdirectory(simulator)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_subdirectory(fuzz)
endif()
