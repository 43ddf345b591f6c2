// Changes to flags that a package fixed for an older torch or nvcc. Each function returns a
// sentence for the user if it changed something, and else nothing.
#pragma once

#include "daemon/inputs/inputs.hpp"
#include "daemon/toolchain/cuda/plan.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

// To the C++ standard that torch asks for, if its headers are in one of `roots`.
std::string raise_standard(Words& words, Dialect dialect, const Roots& roots);

// Unless that would leave no target at all.
std::string drop_refused_targets(Words& words, const CudaInstall& nvcc);

// Keeps the PTX, and for each of `gpus` the code that its driver would have picked. Adds a GPU that
// is newer than all of a list of generic targets.
std::string keep_targets_for(Words& words, const std::vector<Arch>& gpus, const CudaInstall& nvcc);

}  // namespace opkiln::daemon
