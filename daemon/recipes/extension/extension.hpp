// Finds or builds a torch extension: each source alone, then the link.
#pragma once

#include "client/protocol/requests.hpp"
#include "daemon/build/builder.hpp"
#include "daemon/toolchain/cpu_target.hpp"

namespace opkiln::daemon {

// The artifact is the linked library or program. `target` is what -march=native stands for, and
// matters to nothing else. Throws as Builder::obtain does.
Obtained obtain_extension(Builder& builder, const Session& session,
                          const client::ExtensionSpec& spec, const CpuTarget& target);

}  // namespace opkiln::daemon
