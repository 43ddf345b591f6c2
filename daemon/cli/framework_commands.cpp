// `run`, `enable` and `disable`. The hooks that they switch on are in the Python package.
#include <fmt/core.h>
#include <unistd.h>

#include "base/error.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/launcher_folder.hpp"

namespace opkiln::daemon {
namespace {

std::string framework_part(const std::string& name) {
  const std::string path = client::installation().prefix + "/" + name;
  if (access(path.c_str(), R_OK) != 0) {
    fail(
        "this opkiln has no Python package, which this command needs. Install opkiln with pip in "
        "PyTorch's environment, and use its `opkiln` command.");
  }
  return path;
}

int run_with_hooks(const Invocation& invocation) {
  if (invocation.all("COMMAND").empty()) {
    throw UsageError("name a command, as in: opkiln run -- python train.py");
  }
  const std::string startup = framework_part("_frameworks/startup");
  if (startup.find(':') != std::string::npos) {
    fail("PYTHONPATH cannot hold {}, which has a colon. Use `opkiln enable`.", startup);
  }
  std::string search =
      invocation.has("--apex") ? fmt::format("{0}:{0}/with-apex", startup) : startup;
  if (const auto inherited = variable(invocation.caller.environment, "PYTHONPATH")) {
    search += ":" + *inherited;
  }
  Environment environment = with_launchers(invocation.caller);
  environment["PYTHONPATH"] = search;
  for (const char* name : {"_OPKILN_PYTHON", "_OPKILN_PREFIX", "_OPKILN_PACKAGE_DIRS"}) {
    environment.erase(name);
  }
  return become(invocation.all("COMMAND"), environment);
}

int switch_hooks(const Invocation& invocation, const std::string& action) {
  return become_python_tool(invocation, action, "enable.py",
                            invocation.has("--apex") ? Words{action, "--apex"} : Words{action});
}

}  // namespace

int become_python_tool(const Invocation& invocation, const std::string& command,
                       const std::string& script, const Words& arguments) {
  const std::string path = framework_part("_cli/" + script);
  const auto python = variable(invocation.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    fail("which Python environment is meant? Run `python -m opkiln {}` in it.", command);
  }
  return become(Words{*python, path} + arguments, invocation.caller.environment);
}

std::vector<Subcommand> framework_commands() {
  const Option apex{"--apex", Option::flag, "Also provide the apex package if none is installed"};
  return {
      {"run",
       "Run a command whose compilers use the cache, and whose frameworks use opkiln's ops",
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
