// `run`, `enable` and `disable`. The hooks that they switch on are in the Python package.
#include <fmt/core.h>
#include <unistd.h>

#include "base/error.hpp"
#include "base/file.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/build/session.hpp"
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

// Many a setup.py sets MAX_JOBS to a number of its own, which says nothing about this machine.
void set_jobs_of_package_build(const client::Caller& caller, Environment& environment) {
  const Session session(caller, Purpose::serve);  // The launcher would ignore a wrong setting.
  environment[client::k_jobs_variable] = std::to_string(session.job_limit());
  // Most of its jobs then wait for the remote cache or for other machines, and not for a core.
  if (session.useful_width() > session.job_limit()) {
    environment["MAX_JOBS"] = std::to_string(session.useful_width());
  }
}

// Builds start their compilers in other folders.
void make_paths_whole(const client::Caller& caller, Environment& environment) {
  const client::Settings settings = client::read_settings(caller);
  for (const auto& [name, path] : {std::pair("OPKILN_CACHE_DIR", settings.cache_dir),
                                   {"OPKILN_BASE_CACHE", settings.base_cache},
                                   {"OPKILN_RECORD", settings.record},
                                   {"OPKILN_REMOTE_CA", settings.remote_ca},
                                   {"OPKILN_SIGNING_KEY", settings.signing_key},
                                   {"OPKILN_TRUSTED_KEYS", join(settings.trusted_keys, ":")}}) {
    // Another node has a home folder of its own.
    if (!variable(environment, name).value_or("~").starts_with('~')) {
      environment[name] = path;
    }
  }
}

// A JIT asks for nothing that its own folder has, so a new list would lack that.
void warn_of_warm_workspaces(const client::Caller& caller) {
  const auto list = variable(caller.environment, "OPKILN_RECORD");
  for (const client::JitLibrary& jit : client::k_jit_libraries) {
    const std::string workspace = jit.workspace_in(caller.environment);
    if (list && !is_present(*list) && !paths_in(workspace).empty()) {
      fmt::print(stderr,
                 "opkiln: {} will lack what {} has already built in {}. To list that too, set {} "
                 "to an empty folder.\n",
                 *list, jit.name, workspace, jit.variable);
    }
  }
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
  warn_of_warm_workspaces(invocation.caller);
  Environment environment = with_launchers(invocation.caller);
  environment["PYTHONPATH"] = search;
  make_paths_whole(invocation.caller, environment);
  if (environment.contains(client::k_journal_variable)) {
    set_jobs_of_package_build(invocation.caller, environment);
  }
  for (const char* name :
       {"_OPKILN_PYTHON", "_OPKILN_PREFIX", "_OPKILN_PACKAGE_DIRS", "_OPKILN_PYTHON_INCLUDE"}) {
    environment.erase(name);
  }
  return become(invocation.all("COMMAND"), environment);
}

}  // namespace

int leave_to_python(const Invocation&) {
  framework_part("_cli");
  fail("which Python environment is meant? Use its own `opkiln`, or `python -m opkiln` in it.");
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
       leave_to_python},
      {"disable", "Undo `enable`", "opkiln disable", {}, leave_to_python},
  };
}

}  // namespace opkiln::daemon
