// Child processes: no shell, a time limit, bounded output, and none outlives its parent.
#pragma once

#include <chrono>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace opkiln::inline base {

using Seconds = std::chrono::duration<double>;

struct Pipe {
  Pipe();

  Descriptor reader;
  Descriptor writer;
};

struct Command {
  Words arguments;  // A first one with no slash is looked up on its PATH.
  Environment environment;
  std::string directory;
  Seconds timeout{60};
  std::string input = "/dev/null";   // The file that is its stdin.
  std::string printed;               // If set, the file that gets its stdout.
  std::function<void()> checkpoint;  // Called many times a second. If it throws, the program ends.
  bool ends_gracefully = false;      // To end it early, it gets SIGTERM, and SIGKILL only later.
  std::uint64_t address_space = 0;   // If set, its limit in bytes, as with `ulimit -v`.
};

struct Outcome {
  int status = 0;
  std::string output;  // stdout and stderr together, cut off at 4 MiB.
};

// Throws Error if the program cannot start, times out, prints without end or is killed.
Outcome run(const Command& command);

// Takes this process's place, so signals and the exit status need no relay. Returns, with the
// status that a shell would give, only if the program cannot start.
int become(const Words& arguments, const Environment& environment);

// If it failed, throws Error: "cannot `action`", with its output.
void check_outcome(const Outcome& outcome, const std::string& action);

// Its PATH, or the usual one.
std::string program_path(const Environment& environment);

// Everywhere that a program of that name is looked for, and the first there is, or else nothing.
Words program_candidates(const std::string& name, const Environment& environment,
                         const std::string& directory);
std::string find_program(const std::string& name, const Environment& environment,
                         const std::string& directory);

}  // namespace opkiln::inline base
