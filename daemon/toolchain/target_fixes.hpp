// Changes to the GPU targets of a package's nvcc commands. A function that returns text returns a
// sentence for the user if it overruled the package, and else nothing.
#pragma once

#include "daemon/toolchain/cuda/plan.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

// Unless that would leave no target at all.
std::string drop_refused_targets(Words& words, const CudaInstall& nvcc);

// A command that leaves its targets open gets `gpus`. Any other keeps its PTX, and for each GPU the
// code that its driver would have picked, and gains the GPUs that are too new for its list.
std::string fit_targets_to(Words& words, const std::vector<Arch>& gpus, const CudaInstall& nvcc);

// CMake finds the "native" GPUs by running a program. If this command compiles one, and an install
// is for other GPUs than this machine's, it gets the install's header, which answers for those.
void answer_gpu_detection(Words& words, const Environment& environment);

}  // namespace opkiln::daemon
