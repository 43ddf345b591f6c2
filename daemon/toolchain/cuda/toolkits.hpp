// The one choice of the CUDA toolkit that builds for a torch.
#pragma once

#include "client/protocol/torch_build.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"

namespace opkiln::daemon {

inline std::string toolkit_home(const CudaInstall& nvcc) { return parent_of(parent_of(nvcc.path)); }

struct Toolkit {
  CudaInstall nvcc;
  std::string problem;  // Why nvcc cannot be run, or has failed its proof; else empty.
  std::string missing;  // What a builder that knows only its CUDA_HOME would lack; else empty.
  bool has_libraries = false;  // cuBLAS and the others whose headers torch's own include.

  // torch accepts any minor version.
  bool suits(int torch_cuda) const {
    return problem.empty() && nvcc.version / 1000 == torch_cuda / 1000;
  }
};

struct ToolkitRequest {
  int cuda = 0;           // torch's version, as 12080; 0 if there is none.
  std::string named;      // An nvcc that the user has named. It is taken whatever it is.
  std::string preferred;  // An nvcc that is taken if it suits torch.
  std::string fallback;   // An nvcc that is taken if none suits torch.
  bool is_exact = false;  // No other minor version will do.
};

// 12080 for a torch that was built with CUDA 12.8; 0 for none, or for one without CUDA.
int cuda_of(const std::optional<client::TorchBuild>& torch);

// The nvcc that torch's own builder would run. Empty if there is none.
std::string torch_default_nvcc(const client::Caller& caller);

// That nvcc's toolkit; or with none named, all that are found, nearest first.
std::vector<Toolkit> find_toolkits(const client::Caller& caller, const std::string& nvcc = "");

// Among those that suit torch: a complete one, then one of torch's minor version, then the nearest.
std::optional<Toolkit> choose_toolkit(const client::Caller& caller, const ToolkitRequest& request);

// The one that `opkiln run` gives to builds.
std::optional<Toolkit> toolkit_for_builds(const client::Caller& caller);

}  // namespace opkiln::daemon
