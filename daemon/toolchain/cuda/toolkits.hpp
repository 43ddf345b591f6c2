// Which of a machine's CUDA toolkits suits its torch.
#pragma once

#include "daemon/toolchain/cuda/discovery.hpp"

namespace opkiln::daemon {

// 12080 for a torch that was built with CUDA 12.8; 0 if the folder has no torch, or one without.
int torch_cuda_version(const std::string& torch_dir);

inline std::string toolkit_home(const CudaInstall& nvcc) { return parent_of(parent_of(nvcc.path)); }

// What keeps other builders, which know only its home, from using it as CUDA_HOME; else empty.
std::string gap_in_toolkit(const CudaInstall& nvcc, const client::Caller& caller);

// 2 for torch's own version, 1 for another that torch accepts, and else 0.
int fit_to_torch(const CudaInstall& nvcc, int torch_cuda);

// The nearest of those that fit best, unless none fits.
std::optional<CudaInstall> nvcc_for_torch(const client::Caller& caller, int torch_cuda,
                                          bool needs_whole_toolkit);

}  // namespace opkiln::daemon
