// The compilers, headers and libraries that this machine would build an extension with.
#pragma once

#include "daemon/compile/unit.hpp"
#include "daemon/recipes/extension/plan.hpp"

namespace opkiln::daemon {

// Empty ones stand for a machine that has no compiler.
struct ExtensionTools {
  // Their roots are Python's, CUDA's and then the compiler's own.
  Toolchain cxx;
  Toolchain cuda;    // Only if there are CUDA sources.
  Toolchain linker;  // Its fingerprint covers both, and the shared libraries that the link names.
  Words cuda_flags;  // The plan's, with "native" spelled out.
  Words link_flags;
  Words notices;               // What was fixed or is amiss, to say before a build.
  bool misfits_torch = false;  // Its toolkit is for another CUDA.
};

// Numbers their roots in `plan`. Throws Error, naming what to install, if a tool is missing.
ExtensionTools find_extension_tools(const Session& session, ExtensionPlan& plan);

}  // namespace opkiln::daemon
