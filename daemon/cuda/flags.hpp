// Users write nvcc's flags, whichever compiler runs.
#pragma once

#include <string>
#include <vector>

#include "daemon/cuda/toolchain.hpp"

namespace opkiln::daemon {

struct CudaFlags {
  std::vector<std::string> for_nvrtc;
  std::vector<std::string> for_nvcc;
  std::vector<std::string> macros;  // "-DN=4" and "-UN", in order, and in neither list above.
  std::string standard;             // "c++17", or empty.
  std::string host_compiler;        // From -ccbin.
  std::vector<Arch> targets;        // From -arch and -gencode.
};

// Throws client::Error if a flag lacks its value.
CudaFlags sort_cuda_flags(const std::vector<std::string>& flags);

}  // namespace opkiln::daemon
