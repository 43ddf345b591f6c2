# The test driver of docs/contributing/testing.md. It stays out of the staged installation.
set(folder ${PROJECT_BINARY_DIR}/test-driver)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(OPKILN_SHIM_COMPILER clang++-19 REQUIRED)
find_library(OPKILN_BOOST_CONTEXT libboost_context.a REQUIRED)

add_library(test_libcuda SHARED libcuda.cpp)
set_target_properties(test_libcuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                              LIBRARY_OUTPUT_DIRECTORY ${folder})
target_compile_definitions(test_libcuda PRIVATE
  PYTHON="${Python_EXECUTABLE}" SIMULATOR="${CMAKE_CURRENT_SOURCE_DIR}/simulator"
  BUILD_FOLDER="${folder}" SHIM_COMPILER="${OPKILN_SHIM_COMPILER}")

# Only kernels are instrumented. The executor gives them the sanitizers' runtime and its own symbols.
add_executable(test_executor shim/executor.cpp shim/block.cpp)
set_target_properties(test_executor PROPERTIES OUTPUT_NAME executor ENABLE_EXPORTS ON
                                               CXX_VISIBILITY_PRESET default
                                               RUNTIME_OUTPUT_DIRECTORY ${folder})
target_link_libraries(test_executor PRIVATE ${OPKILN_BOOST_CONTEXT} ${CMAKE_DL_LIBS})
target_link_options(test_executor PRIVATE -fsanitize=address,undefined)

add_custom_target(test_driver DEPENDS test_libcuda test_executor)
