// Each group of commands describes its options as data, so that one file alone pays for CLI11.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

struct Option {
  // `rest` is every word after the flags, exactly as it was typed.
  enum Kind { flag, value, required_value, values, rest };

  std::string name;  // "--json", or "FILE" for a positional argument.
  Kind kind;
  std::string help;
};

inline const Option k_json_option{"--json", Option::flag, "Print JSON"};

struct Invocation {
  client::Caller caller;
  std::map<std::string, Words> given;  // By Option::name.

  bool has(const std::string& name) const { return given.contains(name); }
  Words all(const std::string& name) const { return has(name) ? given.at(name) : Words{}; }
  std::string last(const std::string& name) const { return has(name) ? given.at(name).back() : ""; }
};

// Ends the command with status 2. Any other exception ends it with 1.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Subcommand {
  std::string name;  // "ls", or "daemon stop".
  std::string summary;
  std::string examples;
  std::vector<Option> options;
  std::function<int(const Invocation&)> run;  // Returns the exit status.
};

std::vector<Subcommand> daemon_commands();
std::vector<Subcommand> doctor_commands();
std::vector<Subcommand> framework_commands();
std::vector<Subcommand> package_commands();
std::vector<Subcommand> prewarm_commands();
std::vector<Subcommand> record_commands();
std::vector<Subcommand> store_commands();
std::vector<Subcommand> team_commands();
std::vector<Subcommand> toolkit_commands();

// For a command that the Python package runs, and of which this program has only the help.
int leave_to_python(const Invocation& invocation);

}  // namespace opkiln::daemon
