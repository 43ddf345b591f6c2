// What a load does about device code: it lists the kernels and copies their sources. That needs
// neither CUDA nor a GPU.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/cuda/toolchain.hpp"
#include "daemon/op/snapshot.hpp"

namespace opkiln::daemon {

// The artifact is a Snapshot, and the signatures are its kernels and kernel templates.
Obtained obtain_device_scan(Builder& builder, const Session& session, const OpDescription& op);

DeviceSources device_sources(const OpDescription& op, std::string snapshot);

// What Clang can use of an op's device flags, and the macros of that compiler for that GPU.
std::vector<std::string> device_scan_arguments(const std::vector<std::string>& flags,
                                               int capability, CudaCompiler compiler, int version);

}  // namespace opkiln::daemon
