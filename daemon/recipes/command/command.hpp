// Answers the launcher: fixes a compiler's flags, and serves it from the cache if it can.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/placeholder.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// With the settings under which a build's own compiles run.
Session launcher_session(Session session);

// Throws Error if that is no nvcc that works.
CudaInstall nvcc_at(const std::string& path, const client::Caller& caller);

// Whatever goes wrong, the reply has the launcher run the compiler itself. The exception is a
// compile that OPKILN_NO_COMPILE forbids, which fails.
client::CompileReply answer_command(Builder& builder, Session session,
                                    const client::CompileSpec& spec);

// Does the compile that was put off. Unless it fails, the reply has the object and no other file.
client::CompileReply compile_placeholder(Builder& builder, Session session,
                                         const Placeholder& placeholder, const std::string& run);

}  // namespace opkiln::daemon
