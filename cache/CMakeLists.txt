file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(opkiln_cache STATIC ${sources})
opkiln_unite_folders(opkiln_cache)
target_link_libraries(opkiln_cache PUBLIC opkiln_base
                      PRIVATE SQLite::SQLite3 OpenSSL::Crypto CURL::libcurl ${OPKILN_ZSTD})

configure_file(team/aws_settings.py ${OPKILN_STAGE}/share/opkiln/aws_settings.py COPYONLY)
install(FILES team/aws_settings.py DESTINATION share/opkiln)
