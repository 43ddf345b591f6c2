// Compiles an extension's CUDA source to an object file.
#pragma once

#include <string>

#include "daemon/build/scratch_dir.hpp"
#include "daemon/extension/job.hpp"

namespace opkiln::daemon {

// Returns the headers that were read. Throws Error with nvcc's output.
Words compile_with_nvcc(const ExtensionJob& job, const ExtensionUnit& unit,
                        const CompilerInput& input, const ScratchDir& scratch,
                        const std::string& output);

}  // namespace opkiln::daemon
