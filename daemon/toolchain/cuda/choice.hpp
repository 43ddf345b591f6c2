// The part of choose_cuda that touches no file.
#pragma once

#include <vector>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The best plan of each toolchain that has one, best first, with no host compiler yet.
std::vector<CudaPlan> rank_cuda_plans(const std::vector<CudaInstall>& toolchains,
                                      const GpuRequest& gpu);

}  // namespace opkiln::daemon
