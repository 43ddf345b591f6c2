add_executable(opkiln-nvrtc main.cpp)
# It runs with NVRTC's folder as its library path, where conda keeps a C++ runtime of its own.
target_link_options(opkiln-nvrtc PRIVATE -static-libstdc++ -static-libgcc)
target_link_libraries(opkiln-nvrtc PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(opkiln-nvrtc PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/libexec/opkiln)
install(TARGETS opkiln-nvrtc DESTINATION libexec/opkiln)
add_dependencies(opkiln_daemon opkiln-nvrtc)

set(headers ${OPKILN_STAGE}/share/opkiln/nvrtc-libc)
foreach(file opkiln_libc.h opkiln_implied.h cmath)
  configure_file(${file} ${headers}/${file} COPYONLY)
endforeach()
foreach(file assert.h cassert float.h cfloat limits.h climits math.h stddef.h cstddef stdint.h cstdint
             stdio.h cstdio stdlib.h cstdlib string.h cstring)
  file(CONFIGURE OUTPUT ${headers}/${file} CONTENT "#include <opkiln_libc.h>\n")
endforeach()
install(DIRECTORY ${headers} DESTINATION share/opkiln)
