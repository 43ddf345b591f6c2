// Kernels for one GPU, from a snapshot.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/snapshot.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The artifact is a cubin or PTX, and the signatures are its kernels: the one `instantiation`,
// which must be normalised, or if that is empty all that are not templates.
Obtained obtain_kernels(Builder& builder, const Session& session, const DeviceSources& sources,
                        const std::string& instantiation, const GpuWish& wish);

}  // namespace opkiln::daemon
