// The daemon's answers to requests for code.
#pragma once

#include "client/protocol/wire.hpp"
#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// The packed reply. Throws Error.
// If `lease` gets set, to a lock or a folder, it must be held until the client hangs up.
std::string answer(Builder& builder, const Session& session, client::Message& request,
                   std::shared_ptr<void>& lease);

}  // namespace opkiln::daemon
