// The compilers, headers and libraries that this machine would build an extension with.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "daemon/cuda/toolchain.hpp"
#include "daemon/extension/plan.hpp"
#include "daemon/host/system_compiler.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {

// What compiles one language.
struct ExtensionCompiler {
  std::shared_ptr<const SystemCompiler> host;
  Words flags;  // The plan's, with "native" spelled out.
  std::string label;
  cache::Digest fingerprint;
  Roots roots;                              // Searched after a unit's own.
  std::vector<std::uint16_t> root_numbers;  // Where each of them is among all roots.
};

struct ExtensionTools {
  // Throws Error, naming what to install, if one is missing.
  ExtensionTools(const Session& session, const ExtensionPlan& plan);

  const ExtensionCompiler& compiler_of(const ExtensionUnit& unit) const {
    return unit.is_cuda ? cuda : cxx;
  }

  ExtensionCompiler cxx;
  ExtensionCompiler cuda;  // Only if there are CUDA sources.
  std::optional<CudaToolchain> nvcc;
  Words cuda_library_dirs;
  Roots all_roots;  // The plan's, then Python's, CUDA's and the compilers'.
  std::string label;
  cache::Digest fingerprint;  // Also of the shared libraries that the link names.
};

}  // namespace opkiln::daemon
