// Finds each NVRTC and nvcc, and asks it what it is.
#pragma once

#include <string>
#include <vector>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

struct CudaFind {
  CudaInstall toolchain;
  std::string problem;  // Empty if it is usable.
};

// Nearest to the caller first. If a setting names a compiler, that is the only one of its kind, and
// there is none of a kind that no setting names unless it is `insisted` on.
std::vector<CudaFind> survey_cuda(const client::Caller& caller, const client::Settings& settings,
                                  CudaCompiler compiler, bool insisted = false);

// Our stand-ins for the C headers, which NVRTC lacks.
std::string nvrtc_libc_dir();

// What opkiln-nvrtc runs in, which is nothing of the caller's.
Environment nvrtc_environment(const std::string& library);

}  // namespace opkiln::daemon
