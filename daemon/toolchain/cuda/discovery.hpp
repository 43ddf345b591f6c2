// Finds each NVRTC and nvcc, and asks it what it is.
#pragma once

#include <string>
#include <vector>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

struct CudaCandidate {
  CudaInstall toolchain;
  std::string problem;  // Empty if it is usable.
};

// Nearest to the caller first. If a setting names a compiler, that is the only one of its kind, and
// there is none of a kind that no setting names unless it `is_required`.
std::vector<CudaCandidate> find_cuda_compilers(const client::Caller& caller,
                                               const client::Settings& settings,
                                               CudaCompiler compiler, bool is_required = false);

// Our stand-ins for the C headers, which NVRTC lacks.
std::string nvrtc_libc_dir();

// What opkiln-nvrtc runs in, which is nothing of the caller's.
Environment nvrtc_environment(const std::string& library);

}  // namespace opkiln::daemon
