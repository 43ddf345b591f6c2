// Answers the launcher: fixes a compiler's flags, and serves it from the cache if it can.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/placeholder.hpp"

namespace opkiln::daemon {

// Whatever goes wrong, the reply has the launcher run the compiler itself. The exception is a
// compile that OPKILN_NO_COMPILE forbids, which fails.
client::CompileReply answer_command(Builder& builder, Session session,
                                    const client::CompileSpec& spec);

// Does the compile that was put off. Unless it fails, the reply has the object and no other file.
client::CompileReply compile_placeholder(Builder& builder, Session session,
                                         const Placeholder& placeholder, const std::string& run);

}  // namespace opkiln::daemon
