set(kept_targets X86 AArch64)

function(llvm_config variable)
  execute_process(COMMAND ${OPKILN_LLVM_ROOT}/bin/llvm-config ${ARGN} OUTPUT_VARIABLE words
                  OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE status)
  opkiln_require("all of LLVM's static libraries" status EQUAL 0)
  separate_arguments(words)
  set(${variable} ${words} PARENT_SCOPE)
endfunction()

llvm_config(omitted_targets --targets-built)
llvm_config(llvm_libraries --link-static --libfiles ${kept_targets} lto option passes coverage
            frontendopenmp frontenddriver frontendhlsl windowsdriver debuginfodwarf)
list(REMOVE_ITEM omitted_targets ${kept_targets})
list(FILTER llvm_libraries EXCLUDE REGEX Polly)

set(clang_libraries clangTooling clangCodeGen clangFrontend clangDriver clangSerialization clangParse
    clangSema clangAPINotes clangAnalysis clangEdit clangASTMatchers clangAST clangSupport clangLex
    clangBasic lldELF lldCommon)
list(TRANSFORM clang_libraries REPLACE ".+" "${OPKILN_LLVM_ROOT}/lib/lib\\0.a")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(opkiln-worker ${sources})
opkiln_unite_folders(opkiln-worker)
target_include_directories(opkiln-worker SYSTEM PRIVATE ${OPKILN_LLVM_ROOT}/include)
target_link_libraries(opkiln-worker PRIVATE opkiln_protocol -Wl,--start-group ${clang_libraries}
                      ${llvm_libraries} -Wl,--end-group ZLIB::ZLIB ${OPKILN_ZSTD})
# Relocating a program of this size would take longer than a small compile.
set_target_properties(opkiln-worker PROPERTIES POSITION_INDEPENDENT_CODE OFF
                      RUNTIME_OUTPUT_DIRECTORY ${OPKILN_STAGE}/libexec/opkiln)
target_link_options(opkiln-worker PRIVATE -no-pie LINKER:--strip-all)
foreach(target ${omitted_targets})
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    target_link_options(opkiln-worker PRIVATE
                        LINKER:--defsym=LLVMInitialize${target}${part}=opkiln_omitted_target)
  endforeach()
endforeach()
install(TARGETS opkiln-worker DESTINATION libexec/opkiln)

# Clang's own headers, but for those of other processors and languages.
set(resources ${OPKILN_STAGE}/share/opkiln/clang)
file(GLOB headers ${OPKILN_LLVM_ROOT}/lib/clang/19/include/*.h)
list(FILTER headers EXCLUDE REGEX
     "/(__clang_|altivec|arm_(cde|mve|sme|sve)|hexagon|hvx|l[as]+x|msa|opencl|riscv|sifive|ve[cl]intrin|wasm)[^/]*$")
file(COPY ${headers} DESTINATION ${resources}/include)
file(GLOB preludes RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cuda/*.h)
foreach(header ${preludes})
  configure_file(${header} ${resources}/${header} COPYONLY)
endforeach()
install(DIRECTORY ${resources} DESTINATION share/opkiln)
