file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(opkiln_cache STATIC ${sources})
target_link_libraries(opkiln_cache PRIVATE
  SQLite::SQLite3 OpenSSL::Crypto CURL::libcurl ${OPKILN_ZSTD}
  fmt::fmt Threads::Threads)
