// What a compiler's command line asks for, where that is one object or device image from one
// source.
#pragma once

#include "client/protocol/caller.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

struct DepfileRequest {
  std::string path;  // Empty if none is wanted.
  std::string target;
  bool has_system_headers = false;
  bool has_empty_rules = false;
};

struct CommandLine {
  Dialect dialect;
  std::string language;  // As after -x.
  std::string source;    // These two are as they were spelled.
  std::string output;
  DepfileRequest depfile;
  Words arguments;         // All but those that name the output or ask for the depfile.
  Words options;           // Those of `arguments` that say how the object comes out.
  Words places;            // The folders and files that those and CPATH name, as they were spelled.
  bool is_merged = false;  // The source stands for several, and needs more memory than they.
  std::string jit;         // The one whose compile it is, if its folders then make no difference.
};

Dialect dialect_of(const std::string& compiler);

// Throws Error, with the reason, if the command does anything else. Response files must have been
// expanded.
CommandLine read_command_line(const Words& command, const client::Caller& caller);

}  // namespace opkiln::daemon
