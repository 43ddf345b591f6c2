// What a load does about device code: it lists the kernels and copies their sources. That needs
// neither CUDA nor a GPU.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/op/source_snapshot.hpp"

namespace opkiln::daemon {

// The details are its kernels, kernel templates and variables. It has no artifact.
Obtained obtain_kernel_list(Builder& builder, const Session& session, const OpDescription& op);

// Reads the headers that the list names.
DeviceSources device_sources(const OpDescription& op, const cache::Record& list);

}  // namespace opkiln::daemon
