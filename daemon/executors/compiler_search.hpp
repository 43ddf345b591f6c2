// Where a node may keep the compilers of another machine's job.
#pragma once

#include "daemon/compile/remote.hpp"

namespace opkiln::daemon {

// The job's toolchain with the paths of each of this node's that may be the same, likeliest first.
// Only a fingerprint can tell whether one is.
std::vector<Toolchain> similar_toolchains(const RemoteJob& job, const client::Caller& node);

}  // namespace opkiln::daemon
