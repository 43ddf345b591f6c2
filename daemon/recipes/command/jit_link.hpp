// A JIT's link of a shared library. A node with a toolchain always links, and stores the library
// for those that have none.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {

// Two compiles of one source differ in their bytes, and a node may get each object from another
// builder. So a link's key holds what its objects were made of, which this file beside each notes.
std::pair<std::string, std::string> note_for_link(const std::string& object,
                                                  const cache::Digest& bytes,
                                                  const cache::Digest& identity);

using CompileStep = std::function<client::CompileReply(const Words& command)>;

// `compile` gets a command for each source that the link names. Throws Miss where there is no
// toolchain and no such library, and Error if the command cannot be cached.
client::CompileReply link_for_jit(Builder& builder, const Session& session, const std::string& jit,
                                  const Words& command, const CompileStep& compile);

}  // namespace opkiln::daemon
