// NVIDIA's rules on which compiler builds, which driver loads and which GPU runs what.
#pragma once

#include <string>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// Whether code for `target` runs on the GPU, and is of the kind, that `wanted` names.
bool target_serves(const Arch& target, const Arch& wanted);

bool can_build(const CudaInstall& toolchain, const Arch& target);

// The oldest driver that loads what a compiler of that version builds.
int oldest_driver(int version, bool ptx);

// What to install or update so that the wish can be met.
std::string cuda_remedy(const GpuWish& wish, CudaCompiler compiler);

}  // namespace opkiln::daemon
