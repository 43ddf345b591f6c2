// `install`, `repair` and `cc`. The Python package drives pip, and the launcher is a program apart.
#include <nlohmann/json.hpp>

#include "cache/team/remote.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"
#include "client/runtime/gpus.hpp"
#include "daemon/build/session.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/doctor.hpp"

namespace opkiln::daemon {
namespace {

// As "sm_80 compute_80". Empty on a machine with no GPU, unless TORCH_CUDA_ARCH_LIST names some.
std::string gpus_to_build_for(const client::Caller& caller) {
  Words names;
  const auto listed = variable(caller.environment, "TORCH_CUDA_ARCH_LIST");
  if (listed && listed != "native") {
    std::ranges::transform(parse_arch_list(*listed), std::back_inserter(names), target_name);
  } else {
    for (const client::GpuInfo& gpu : client::list_gpus().gpus) {
      names.push_back(target_name({gpu.capability}));
    }
  }
  return join(names, " ");
}

int run_installer(Invocation invocation, const std::string& action, const Words& arguments) {
  const Session session(invocation.caller, Purpose::serve);  // The launcher ignores wrong settings.
  if (!session.settings.remote.empty()) {
    cache::Remote::of(session.access);
  }
  if (session.useful_width() > session.job_limit()) {
    invocation.caller.environment[client::k_jobs_variable] = std::to_string(session.job_limit());
    invocation.caller.environment["MAX_JOBS"] = std::to_string(session.useful_width());
  }
  invocation.caller.environment[client::k_gpus_variable] = gpus_to_build_for(invocation.caller);
  return become_python_tool(invocation, action, "install.py", Words{action} + arguments);
}

int install_packages(const Invocation& invocation) {
  if (invocation.all("ARGS").empty()) {
    throw UsageError("name a package, as in: opkiln install causal-conv1d");
  }
  return run_installer(invocation, "install", invocation.all("ARGS"));
}

Words broken_packages(const client::Caller& caller) {
  nlohmann::json report;
  const client::Settings settings = client::read_settings(caller);
  DoctorSection section{caller, settings, report};
  examine_packages(section);
  return report["broken"];
}

int repair_packages(const Invocation& invocation) {
  return run_installer(
      invocation, "repair",
      invocation.has("PACKAGE") ? invocation.all("PACKAGE") : broken_packages(invocation.caller));
}

int launch_compiler(const Invocation& invocation) {
  if (invocation.all("COMMAND").empty()) {
    throw UsageError("name a compiler, as in: opkiln cc g++ -c main.cpp");
  }
  return become(Words{client::installation().launcher()} + invocation.all("COMMAND"),
                client::current_environment());
}

}  // namespace

std::vector<Subcommand> package_commands() {
  return {
      {"install",
       "Install packages as pip does, building them for this environment's torch",
       "opkiln install causal-conv1d\nopkiln install -r requirements.txt",
       {{"ARGS", Option::rest, "What `pip install` takes"}},
       install_packages},
      {"repair",
       "Rebuild the packages that were built for another torch, CUDA or GPU",
       "opkiln repair\nopkiln repair flash-attn",
       {{"PACKAGE", Option::values, "By default, all that `doctor` finds broken"}},
       repair_packages},
      {"cc",
       "Run a compiler through the cache",
       "opkiln cc g++ -O2 -c main.cpp\nopkiln cc nvcc -arch=sm_90 -c kernels.cu",
       {{"COMMAND", Option::rest, "nvcc or a C or C++ compiler, and its arguments"}},
       launch_compiler},
  };
}

}  // namespace opkiln::daemon
