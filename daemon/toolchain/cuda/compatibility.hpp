// NVIDIA's rules on which compiler builds and which driver loads what.
#pragma once

#include <string>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

bool can_build(const CudaInstall& toolchain, const Arch& target);

// The oldest driver that loads what a compiler of that version builds.
int oldest_driver(int version, bool ptx);

// What to install or update so that code can be built for it.
std::string cuda_remedy(const GpuRequest& gpu, CudaCompiler compiler);

}  // namespace opkiln::daemon
