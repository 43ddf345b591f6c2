file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opkiln_base STATIC ${sources})
opkiln_unite_folders(opkiln_base)
# Header-only, since this code runs inside other people's processes.
target_link_libraries(opkiln_base PUBLIC fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})
