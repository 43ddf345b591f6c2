// What a load does about device code: it lists the kernels and copies their sources. That needs
// neither CUDA nor a GPU.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/snapshot.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The artifact is a Snapshot, and the signatures are its kernels and kernel templates.
Obtained obtain_kernel_list(Builder& builder, const Session& session, const OpDescription& op);

DeviceSources device_sources(const OpDescription& op, std::string snapshot);

// What Clang can use of an op's device flags, and the macros of that compiler for that GPU.
Words device_scan_arguments(const Words& flags, int capability, CudaCompiler compiler, int version);

}  // namespace opkiln::daemon
