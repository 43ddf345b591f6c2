# Talking to the daemon. The daemon links this too.
file(GLOB sources CONFIGURE_DEPENDS protocol/*.cpp)
add_library(opkiln_protocol STATIC ${sources})
opkiln_unite_folders(opkiln_protocol)
target_link_libraries(opkiln_protocol PUBLIC opkiln_base)

# It starts once for every source file, so it maps no library that it can do without.
add_executable(opkiln-cc launcher/main.cpp)
target_link_libraries(opkiln-cc PRIVATE opkiln_protocol)
target_link_options(opkiln-cc PRIVATE -static-libstdc++ -static-libgcc)
set_target_properties(opkiln-cc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/libexec/opkiln)
install(TARGETS opkiln-cc DESTINATION libexec/opkiln)

# Sources that each lazy package compiles into its libraries. They are built here only to be checked.
add_library(opkiln_lazy_runtime OBJECT lazy/runtime.cpp)
opkiln_stage_links(stage_lazy ${CMAKE_CURRENT_SOURCE_DIR}/lazy ${OPKILN_STAGE}/share/opkiln/lazy)
install(DIRECTORY lazy DESTINATION share/opkiln)

# Mapping, calling and launching ops.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(opkiln_runtime STATIC ${sources})
opkiln_unite_folders(opkiln_runtime)
target_link_libraries(opkiln_runtime PUBLIC opkiln_protocol)

# A library for other people's processes. It exports only `symbols`, brings its own C++ runtime,
# and is never unloaded, since its threads and fork handlers stay.
function(opkiln_guest_library target symbols folder)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${symbols}; local: *; };")
  target_link_libraries(${target} PRIVATE opkiln_runtime)
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--version-script=${script}
                                        LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${OPKILN_STAGE}/${folder})
endfunction()

add_subdirectory(capi)
if(OPKILN_PYTHON)
  add_subdirectory(python)
endif()
