// Kernels for one GPU, from a snapshot.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/op/source_snapshot.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The artifact is a cubin or PTX, and the details are its kernels and the op's variables.
// `kernels` is as in KernelsSpec. It has one name, unless the op needs one image.
Obtained obtain_kernels(Builder& builder, const Session& session, const DeviceSources& sources,
                        Words kernels, const GpuRequest& wish);

}  // namespace opkiln::daemon
