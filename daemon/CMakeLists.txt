# Everything that the `opkiln` command is made of, as a library for it and the tests.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/daemon/(worker/|nvrtc/|cli/main.cpp)")
add_library(opkiln_daemon STATIC ${sources})
target_link_libraries(opkiln_daemon PUBLIC opkiln_cache opkiln_wire nlohmann_json::nlohmann_json)

add_subdirectory(nvrtc)
