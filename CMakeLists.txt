cmake_minimum_required(VERSION 3.22)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(opkiln VERSION ${version} LANGUAGES NONE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
include(packaging/dependencies.cmake)

option(OPKILN_TESTS "Build the tests" OFF)
option(OPKILN_PYTHON "Build the Python package" ON)
option(OPKILN_WERROR "Treat warnings as errors" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Designated initialisers leave members at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${OPKILN_WERROR}>:-Werror>
                    -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections LINKER:--as-needed LINKER:--build-id=sha1)
if(SKBUILD)
  add_link_options(-static-libstdc++)  # A bare system with Python may have none.
endif()
add_compile_definitions(OPKILN_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR} kernels/include)

# The build tree holds a working installation, which is also the Python package.
set(OPKILN_STAGE ${PROJECT_BINARY_DIR}/site/opkiln)

# Links to the sources let an edit take effect with no build.
function(opkiln_stage_links name source destination)
  add_custom_target(${name} ALL
    COMMAND ${CMAKE_COMMAND} -E make_directory ${destination}
    COMMAND cp -rsf ${source}/. ${destination}
    COMMAND find ${destination} -xtype l -delete
    VERBATIM)
endfunction()

opkiln_stage_links(stage_kernels ${PROJECT_SOURCE_DIR}/kernels ${OPKILN_STAGE}/share/opkiln/kernels)
install(DIRECTORY kernels DESTINATION share/opkiln)

# The standard library's headers take longer than most of our files, so each folder is compiled as
# one unit. Two files of a folder must therefore not define one name, even privately.
function(opkiln_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

add_subdirectory(base)
add_subdirectory(cache)
add_subdirectory(client)
add_subdirectory(daemon)
if(NOT SKBUILD)
  include(packaging/system.cmake)
endif()
if(OPKILN_TESTS)
  add_subdirectory(tests)
endif()
