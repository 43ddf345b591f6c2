// Child processes: no shell, a time limit, bounded output, and none outlives its parent.
#pragma once

#include <string>
#include <vector>

#include "client/caller.hpp"
#include "client/settings.hpp"

namespace opkiln::daemon {

struct Command {
  std::vector<std::string> arguments;  // A first one with no slash is looked up on its PATH.
  client::Environment environment;
  std::string directory;
  client::Seconds timeout{60};
  std::string input = "/dev/null";  // The file that is its stdin.
};

struct Outcome {
  int status = 0;
  std::string output;  // stdout and stderr together, cut off at 4 MiB.
};

// Throws client::Error if the program cannot start, times out, prints without end or is killed.
Outcome run(const Command& command);

// If a compiler failed, throws client::Error: "cannot `action`", with its output.
void check_compiled(const Outcome& outcome, const std::string& action);

// The caller's PATH, or the usual one.
std::string program_path(const client::Caller& caller);

// Empty if there is none.
std::string find_program(const std::string& name, const client::Caller& caller);

}  // namespace opkiln::daemon
