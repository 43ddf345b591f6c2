# The simulated GPU of docs/contributing/testing.md. It stays out of the staged installation.
set(folder ${PROJECT_BINARY_DIR}/simulator)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_library(OPKILN_LZ4 lz4 REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from support import toolchains; print(toolchains.nvcc().parents[1])"
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests
  OUTPUT_VARIABLE cuda OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(CREATE_LINK ${cuda}/include ${CMAKE_CURRENT_BINARY_DIR}/cuda SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     ptx/*.cpp core/*.cpp instructions/*.cpp gpu/*.cpp api/*.cpp)
add_library(simulator SHARED ${sources})
opkiln_unite_folders(simulator)
set_target_properties(simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(simulator SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/cuda)
target_compile_definitions(simulator PRIVATE FMT_HEADER_ONLY)
target_compile_options(simulator PRIVATE -march=native -ffp-contract=off -fno-math-errno
                                         -fno-strict-aliasing)
target_link_libraries(simulator PRIVATE ${OPKILN_ZSTD} ${OPKILN_LZ4})

add_library(keep_ptx SHARED preload/keep_ptx.cpp)
target_compile_definitions(keep_ptx PRIVATE OWN_PATH="${folder}/libkeep_ptx.so")
target_compile_options(keep_ptx PRIVATE -O2 -fno-threadsafe-statics)

# Both are preloaded into programs that may bring a C++ runtime of their own.
foreach(library simulator keep_ptx)
  set_target_properties(${library} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_link_options(${library} PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL
                                         LINKER:-Bsymbolic LINKER:-z,defs LINKER:-z,nodelete)
endforeach()
