// Reads the declarations of device code. Clang does that, with the macros and the real headers of
// the NVRTC or nvcc that it imitates.
#pragma once

#include "daemon/compile/tools.hpp"

namespace opkiln::daemon {

// The target of a kernel list that lacks a header or a signature. Another toolkit may do better.
constexpr const char* k_partial_list = "partial";

// Stands for the toolkits with whose headers a list would be made now.
cache::Digest listing_toolkits(const Session& session, const CompileUnit& list);

// Whether there is a compiler that could build the kernels of a list.
bool can_build_kernels(const Session& session, const CompileUnit& list);

// For an image that `plan` will build. Throws NeedsAnotherCompiler if a declaration is unreadable.
WorkerResult scan_for_image(const ToolRun& run, const CudaPlan& plan);

}  // namespace opkiln::daemon
