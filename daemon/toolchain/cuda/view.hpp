// A view is a toolkit as one torch's builds see it: links to the toolkit's files, to that torch's
// cuDNN, NCCL and NVSHMEM, and to the tools that opkiln has added to a toolkit that is not its own.
//
// nvcc takes the folder that it is started from for its toolkit, and CMake asks nvcc. So a view
// serves every build system, and no variable has to name it.
#pragma once

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The CUDA_HOME for the caller's torch. It is the toolkit itself if there is nothing to add.
std::string toolkit_view(const CudaInstall& nvcc, const client::Caller& caller);

// Whether `nvcc` is that of a view.
bool is_in_view(const std::string& nvcc);

// The toolkit's own include folder if `folder` is that of a view, and else `folder`.
std::string without_view(const std::string& folder);

}  // namespace opkiln::daemon
