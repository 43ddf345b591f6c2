// Which record of an op's host code serves a caller.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/host/cpu_target.hpp"
#include "daemon/op/description.hpp"

namespace opkiln::daemon {

// The artifact is a shared object, and the signatures are its functions.
Obtained obtain_host_library(Builder& builder, const Session& session, const OpDescription& op,
                             const CpuTarget& target);

// Throws Error if a load would get code that its CPU cannot run.
void require_runnable(const Session& session, const std::string& name, const cache::Record& record);

}  // namespace opkiln::daemon
