# Talking to the daemon. The daemon links this too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opkiln_wire STATIC ${sources})
# Header-only, since this code runs inside other people's processes.
target_link_libraries(opkiln_wire PUBLIC fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS}
                                  PRIVATE nlohmann_json::nlohmann_json)

# Mapping, calling and launching ops.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(opkiln_runtime STATIC ${sources})
target_link_libraries(opkiln_runtime PUBLIC opkiln_wire)

if(OPKILN_PYTHON)
  opkiln_stage_links(stage_python ${CMAKE_CURRENT_SOURCE_DIR}/python/opkiln ${OPKILN_STAGE})
endif()
