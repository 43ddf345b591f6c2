// `run`, `enable` and `disable`. The hooks that they switch on are in the Python package.
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/cli/commands.hpp"

namespace opkiln::daemon {
namespace {

std::string framework_part(const std::string& name) {
  const std::string path = client::installation().prefix + "/_frameworks/" + name;
  if (access(path.c_str(), R_OK) != 0) {
    fail(
        "this opkiln has no Python package, which this command needs. Install opkiln with pip in "
        "PyTorch's environment, and use its `opkiln` command.");
  }
  return path;
}

// Takes this process's place, so signals and the exit status need no relay. Returns, with the
// status that a shell would give, only if the program cannot start.
int become(Words words) {
  constexpr int k_not_executable = 126;
  constexpr int k_not_found = 127;
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t index = 0; index < words.size(); ++index) {
    arguments[index] = words[index].data();
  }
  execvp(arguments[0], arguments.data());
  const int reason = errno;
  fmt::print(stderr, "opkiln: cannot run '{}': {}\n", words[0], std::strerror(reason));
  return reason == ENOENT ? k_not_found : k_not_executable;
}

int run_with_hooks(const Invocation& invocation) {
  if (invocation.all("COMMAND").empty()) {
    throw UsageError("name a command, as in: opkiln run -- python train.py");
  }
  const std::string startup = framework_part("startup");
  if (startup.find(':') != std::string::npos) {
    fail("PYTHONPATH cannot hold {}, which has a colon. Use `opkiln enable`.", startup);
  }
  std::string search =
      invocation.has("--apex") ? fmt::format("{0}:{0}/with-apex", startup) : startup;
  if (const auto inherited = variable(invocation.caller.environment, "PYTHONPATH")) {
    search += ":" + *inherited;
  }
  setenv("PYTHONPATH", search.c_str(), 1);
  for (const char* name : {"_OPKILN_PYTHON", "_OPKILN_PREFIX", "_OPKILN_PACKAGE_DIRS"}) {
    unsetenv(name);
  }
  return become(invocation.all("COMMAND"));
}

int switch_hooks(const Invocation& invocation, const std::string& action) {
  return become_python_tool(invocation, action, "switch.py",
                            invocation.has("--apex") ? Words{action, "--apex"} : Words{action});
}

}  // namespace

int become_python_tool(const Invocation& invocation, const std::string& command,
                       const std::string& script, const Words& arguments) {
  const std::string path = framework_part("tools/" + script);
  const auto python = variable(invocation.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    fail("which Python environment is meant? Run `python -m opkiln {}` in it.", command);
  }
  return become(Words{*python, path} + arguments);
}

std::vector<Subcommand> framework_commands() {
  const Option apex{"--apex", Option::flag, "Also provide the apex package if none is installed"};
  return {
      {"run",
       "Run a command in which ColossalAI, DeepSpeed and apex use opkiln's ops",
       "opkiln run -- torchrun --nproc-per-node 8 train.py\nopkiln run --apex -- python train.py",
       {apex, {"COMMAND", Option::rest, "The program and its arguments, after --"}},
       run_with_hooks},
      {"enable",
       "Do as `run` does for every program in this Python environment",
       "opkiln enable --apex",
       {apex},
       [](const Invocation& invocation) { return switch_hooks(invocation, "enable"); }},
      {"disable",
       "Undo `enable`",
       "opkiln disable",
       {},
       [](const Invocation& invocation) { return switch_hooks(invocation, "disable"); }},
  };
}

}  // namespace opkiln::daemon
