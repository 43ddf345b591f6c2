// Answers the launcher: fixes a compiler's flags, and serves it from the cache if it can.
#pragma once

#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// Whatever goes wrong, the reply has the launcher run the compiler itself. The exception is a
// compile that OPKILN_NO_COMPILE forbids, which fails.
client::CompileReply answer_command(Builder& builder, Session session,
                                    const client::CompileSpec& spec);

}  // namespace opkiln::daemon
