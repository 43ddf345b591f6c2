find_package(Python 3.8 QUIET COMPONENTS Interpreter Development.Module)
opkiln_require("Python's headers" Python_FOUND)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
add_library(opkiln_native MODULE ${sources})
opkiln_unite_folders(opkiln_native)
target_compile_definitions(opkiln_native PRIVATE Py_LIMITED_API=0x03080000)
target_link_libraries(opkiln_native PRIVATE Python::Module)
set_target_properties(opkiln_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so)
opkiln_guest_library(opkiln_native PyInit__native "")

opkiln_stage_links(stage_python ${CMAKE_CURRENT_SOURCE_DIR}/opkiln ${OPKILN_STAGE})
add_dependencies(opkiln_native stage_python)

# In a wheel, the prefix is the package's folder.
if(SKBUILD)
  install(TARGETS opkiln_native DESTINATION .)
endif()
