// Makes the folder that client/protocol/launchers.hpp describes.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

// The caller's environment, with launchers in front of its compilers and of the CUDA toolkit that
// suits its torch. If no folder can be written, the compilers stay as they are.
Environment with_launchers(const client::Caller& caller);

}  // namespace opkiln::daemon
