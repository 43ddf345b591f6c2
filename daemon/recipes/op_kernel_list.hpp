// What a load does about device code: it lists the kernels and copies their sources. That needs
// neither CUDA nor a GPU.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/snapshot.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// The signatures are its kernels and kernel templates. It has no artifact.
Obtained obtain_kernel_list(Builder& builder, const Session& session, const OpDescription& op);

// Reads the headers that the list names.
DeviceSources device_sources(const OpDescription& op, const cache::Record& list);

// What Clang can use of an op's device flags, and the macros of that compiler for that GPU.
Words device_scan_arguments(const Words& flags, int capability, CudaCompiler compiler, int version);

}  // namespace opkiln::daemon
