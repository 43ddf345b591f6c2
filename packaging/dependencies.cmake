# The compiler and libraries that opkiln builds with. A missing one names the packages to install.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/apt-build.txt apt_packages REGEX "^[a-z]")
list(JOIN apt_packages " " apt_packages)

# Stops unless the condition after `what` holds.
function(opkiln_require what)
  if(NOT (${ARGN}))
    message(FATAL_ERROR "opkiln needs ${what} to build. On Debian or Ubuntu, run:\n"
                        "  sudo apt-get install ${apt_packages}\n"
                        "Or build a wheel with packaging/wheel.sh, which needs none of them.")
  endif()
endfunction()

find_program(OPKILN_ANY_COMPILER NAMES c++ g++ clang++)
opkiln_require("a C++ compiler" OPKILN_ANY_COMPILER OR CMAKE_CXX_COMPILER OR DEFINED ENV{CXX})
enable_language(C CXX)
opkiln_require("g++ 12 or later, or clang++" CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)

find_package(Threads REQUIRED)
foreach(package SQLite3 OpenSSL CURL ZLIB fmt nlohmann_json CLI11 tomlplusplus)
  find_package(${package} QUIET)
  opkiln_require(${package} ${package}_FOUND)
endforeach()

find_library(OPKILN_ZSTD zstd)
opkiln_require(zstd OPKILN_ZSTD)

find_path(OPKILN_LLVM_ROOT include/lld/Common/Driver.h HINTS /usr/lib/llvm-19 ${CMAKE_PREFIX_PATH})
foreach(part bin/llvm-config lib/libclangTooling.a lib/liblldELF.a lib/clang/19/include)
  opkiln_require("LLVM, Clang and LLD 19 as static libraries" EXISTS ${OPKILN_LLVM_ROOT}/${part})
endforeach()
