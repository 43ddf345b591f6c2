// The daemon's answers to requests for code.
#pragma once

#include "client/protocol/wire.hpp"
#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// The packed reply. Throws Error.
std::string answer(Builder& builder, const Session& session, client::Message& request);

}  // namespace opkiln::daemon
