# The libraries that opkiln builds with. A missing one names the packages to install.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/apt-build.txt apt_packages REGEX "^[a-z]")
list(JOIN apt_packages " " apt_packages)

function(opkiln_require found what)
  if(NOT ${found})
    message(FATAL_ERROR "opkiln needs ${what} to build. On Debian or Ubuntu, run:\n"
                        "  sudo apt-get install ${apt_packages}")
  endif()
endfunction()

find_package(Threads REQUIRED)
foreach(package SQLite3 OpenSSL CURL ZLIB fmt nlohmann_json CLI11 tomlplusplus)
  find_package(${package} QUIET)
  opkiln_require(${package}_FOUND ${package})
endforeach()

find_library(OPKILN_ZSTD zstd)
opkiln_require(OPKILN_ZSTD zstd)

find_path(OPKILN_LLVM_ROOT include/lld/Common/Driver.h HINTS /usr/lib/llvm-19 ${CMAKE_PREFIX_PATH})
opkiln_require(OPKILN_LLVM_ROOT "LLVM, Clang and LLD 19 as static libraries")
