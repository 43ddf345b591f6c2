// Under `opkiln run`, compilers are found in a folder of links to the launcher:
//
//   compilers/NAME  Comes first on PATH. It stands for the next program of that name.
//   named/NAME      Is what CC or CXX becomes, if that was a path.
//   bin/nvcc        Makes the folder a CUDA_HOME, whose other entries lead to a real toolkit.
//   real/NAME       Leads to the compiler, where PATH must not decide.
//   absent/NAME     Says that there is no such compiler, and that the cache answers in its place.
//
// CMake remembers a compiler's path, so the links also work in any other environment.
#pragma once

#include <array>

#include "base/text.hpp"

namespace opkiln::client {

// Each such folder is in one whose path ends so.
constexpr std::string_view k_launcher_folders = "/opkiln/launchers/";

// What they held before is kept under their names with this prefix.
constexpr std::array k_redirected_variables{"CC", "CXX", "CUDA_HOME"};
constexpr std::string_view k_earlier_prefix = "_OPKILN_EARLIER_";

// Set by `opkiln run`, to a word that is new each time.
constexpr const char* k_run_variable = "_OPKILN_RUN";
// Set by `opkiln install`: the file that it follows compiles in, and the GPUs that it builds for.
constexpr const char* k_journal_variable = "_OPKILN_JOURNAL";
constexpr const char* k_gpus_variable = "_OPKILN_GPUS";
// Also the package's name, the folder that holds all of its sources, and whether those stay in use.
constexpr const char* k_package_variable = "_OPKILN_PACKAGE";
constexpr const char* k_package_root_variable = "_OPKILN_PACKAGE_ROOT";
constexpr const char* k_editable_variable = "_OPKILN_EDITABLE";
// Where a wheel's build keeps the compiles that it may put off until their link.
constexpr const char* k_placeholders_variable = "_OPKILN_PLACEHOLDERS";
// The real limit on compiles. MAX_JOBS may have been raised for transfers, or set by a setup.py.
constexpr const char* k_jobs_variable = "_OPKILN_JOBS";
// Set for each real compiler. A launcher under one could wait for its own parent's memory.
constexpr const char* k_inside_variable = "_OPKILN_INSIDE";

// As it would be outside `opkiln run`, but for variables of our own.
Environment without_launchers(Environment environment);

// The compiler that `program` stands for, or else `program` itself. `environment` must be without
// launchers. Empty if that compiler is gone.
std::string behind_launcher(const std::string& program, const Environment& environment);

// Of one word of a command line: whether it names a source file, and whether it holds a flag such
// as -march=native.
bool is_source_name(const std::string& word);
bool asks_for_native_code(const std::string& word);

}  // namespace opkiln::client
