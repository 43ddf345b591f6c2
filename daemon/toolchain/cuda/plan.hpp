// Which NVRTC or nvcc builds device code, for which target, and where the result may run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cache/record.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/caller.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::daemon {

// What device code is wanted for.
struct GpuRequest {
  Arch arch;
  int driver = 0;  // 12040 for CUDA 12.4; 0 where there is no GPU and none was named.
};

enum class CudaCompiler { nvrtc, nvcc };

struct CudaInstall {
  CudaCompiler compiler = CudaCompiler::nvrtc;
  std::string path;
  int version = 0;                // 12040 for 12.4.
  std::string origin;             // Where it was found, such as "pip wheel".
  Words include_dirs;             // CUDA's headers of that version, where installed.
  std::vector<int> capabilities;  // What it can build for, ascending.
  std::string builtins;           // NVRTC's companion library.

  std::string label() const;  // "NVRTC 12.4"

  OPKILN_FIELDS(compiler, path, version, origin, include_dirs, capabilities, builtins)
};

struct CudaPlan {
  CudaInstall toolchain;
  std::string host_compiler;  // nvcc's -ccbin.
  std::string target;         // "sm_90", or "compute_75" for PTX.
  int min_driver = 0;
  std::string reason;

  OPKILN_FIELDS(toolchain, host_compiler, target, min_driver, reason)
};

// The best plan of each toolchain that has one, best first, with no host compiler yet.
std::vector<CudaPlan> rank_cuda_plans(const std::vector<CudaInstall>& toolchains,
                                      const GpuRequest& gpu);

// Throws Error, naming what to install, if nothing fits. `required` is the op's choice, and
// `flags` are its compiler flags, which may hold a -ccbin.
CudaPlan choose_cuda(const client::Caller& caller, const client::Settings& settings,
                     const GpuRequest& gpu, std::optional<CudaCompiler> required,
                     const Words& flags);

// Covers the contents of the compiler and its companions, and the variables that it reads from
// `environment`.
cache::Digest cuda_fingerprint(const CudaPlan& plan, const Environment& environment);

// Nothing if that GPU and driver cannot load such code; otherwise higher is better.
std::optional<int> rank_device_code(const cache::Requirements& requirements, const GpuRequest& gpu);

}  // namespace opkiln::daemon
