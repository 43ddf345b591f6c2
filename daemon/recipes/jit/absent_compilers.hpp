// A JIT asks its compilers for their versions before it builds, and picks flags by the answers. A
// node that has compilers stores those answers, and one that has none gives them again.
#pragma once

#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// `compiler` is a whole path, and has just served a JIT.
void keep_compilers_answers(Builder& builder, const Session& session, const std::string& compiler);

// Whether a JIT has used such a compiler, for the toolkit of the caller's environment.
bool has_compilers_answers(Builder& builder, const Session& session, const std::string& name);

// Nothing if the command is no such question.
std::optional<client::CompileReply> stored_answer(Builder& builder, const Session& session,
                                                  const Words& command);

// The CPU architecture and the major version of CUDA, which a node with no compiler also knows.
void add_platform_to(RequestKey& key, const client::Caller& caller);

}  // namespace opkiln::daemon
