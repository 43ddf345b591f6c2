// Finds or builds the object that one command line asks for.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/line.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

struct CommandResult {
  client::CompileReply reply;
  bool compiled = false;
  Words outside;        // What folders_outside says, if a journal wants to know.
  std::string headers;  // All that it read, a line each, likewise.
};

// A compiler that fails gives a reply like any other. Throws as Builder::obtain does.
CommandResult obtain_command_object(Builder& builder, const Session& session,
                                    const std::string& compiler, const CommandLine& line,
                                    const std::optional<CudaInstall>& nvcc);

// For a JIT on a node that cannot build. Throws Miss, with the remedy.
Obtained obtain_without_toolchain(Builder& builder, const Session& session,
                                  const BuildRequest& request);

// Has the launcher write that artifact to `path`.
void put_output(client::CompileReply& reply, const std::string& path, cache::Entry entry);

// The flags that keep this machine's folders out of that object.
Words prefix_maps_of(const Session& session, const std::string& compiler, const CommandLine& line,
                     const std::optional<CudaInstall>& nvcc);

// Of a compile that has succeeded, and that was asked for no depfile.
std::string object_in(const client::CompileReply& reply);

// As obtain_command_object, but it only looks in the local and team stores.
std::optional<CommandResult> find_command_object(Builder& builder, Session session,
                                                 const std::string& compiler,
                                                 const CommandLine& line,
                                                 const std::optional<CudaInstall>& nvcc);

}  // namespace opkiln::daemon
