# The decoders once more, instrumented. Whatever else they call comes from the usual libraries,
# whose own copies of them give way to these.
set(decoders
  cache/bundle_file.cpp cache/compression.cpp cache/encoding.cpp cache/record.cpp
  cache/signed_record.cpp cache/team/catalog.cpp base/packing.cpp client/protocol/wire.cpp
  client/protocol/arch.cpp daemon/inputs/inputs.cpp)
list(TRANSFORM decoders PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)

add_executable(fuzz ${decoders} ${sources})
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
# -O0 builds in a fraction of the time, and every test run on a new machine builds this.
target_compile_options(fuzz PRIVATE ${sanitizers} -O0 -g1 -Wno-shadow -D_GLIBCXX_ASSERTIONS)
target_link_options(fuzz PRIVATE ${sanitizers} LINKER:--allow-multiple-definition)
target_link_libraries(fuzz PRIVATE opkiln_daemon)
set_target_properties(fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
