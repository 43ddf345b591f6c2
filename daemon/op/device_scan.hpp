// What a load does about device code: it lists the kernels and copies their sources. That needs
// neither CUDA nor a GPU.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/op/snapshot.hpp"

namespace opkiln::daemon {

// The artifact is a Snapshot, and the signatures are its kernels and kernel templates.
Obtained obtain_device_scan(Builder& builder, const Session& session, const OpDescription& op);

DeviceSources device_sources(const OpDescription& op, std::string snapshot);

// What Clang can use of an op's device flags, to read it as for `capability`.
std::vector<std::string> device_scan_arguments(const std::vector<std::string>& flags,
                                               int capability);

}  // namespace opkiln::daemon
