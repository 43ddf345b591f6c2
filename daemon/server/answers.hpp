// The daemon's answers to requests for code.
#pragma once

#include <string>
#include <vector>

#include "client/protocol.hpp"
#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// The parts of the `done` message. Throws Error.
std::vector<std::string> answer(Builder& builder, const Session& session, client::Message& request);

}  // namespace opkiln::daemon
