// `toolkit ls` shows what the daemon would find. `install` and `path` are in the Python package,
// which knows torch and its installer, and they read what `ls` prints.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/file.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/report.hpp"
#include "daemon/toolchain/cuda/arch.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

// Ours are known by their links, since what is behind a link may be laid out anew.
std::string stable_name(const std::string& home, const client::Caller& caller) {
  const Words links = installed_tools(caller, "cuda-");
  const auto link = std::ranges::find(links, home, real_path);
  return link == links.end() ? home : *link;
}

nlohmann::json describe_toolkit(const CudaFind& find, const client::Caller& caller) {
  const CudaInstall& nvcc = find.toolchain;
  const std::string problem = find.problem.empty() ? gap_in_toolkit(nvcc, caller) : find.problem;
  nlohmann::json toolkit{{"cuda", nvcc.version == 0 ? "" : cuda_version_name(nvcc.version)},
                         {"path", stable_name(toolkit_home(nvcc), caller)},
                         {"origin", nvcc.origin},
                         {"problem", problem},
                         {"host_compiler", ""},
                         {"host_compiler_problem", ""}};
  try {
    toolkit["host_compiler"] = problem.empty() ? choose_host_compiler(nvcc, caller, {}) : "";
  } catch (const Error& error) {
    toolkit["host_compiler_problem"] = error.what();
  }
  return toolkit;
}

int list_toolkits(const Invocation& invocation) {
  const client::Caller& caller = invocation.caller;
  std::vector<CudaFind> finds = survey_cuda(caller, {}, CudaCompiler::nvcc, true);
  if (const client::Settings settings = client::read_settings(caller); !settings.nvcc.empty()) {
    const CudaFind named = survey_cuda(caller, settings, CudaCompiler::nvcc, true).front();
    std::erase_if(finds, [&](auto& find) { return find.toolchain.path == named.toolchain.path; });
    finds.insert(finds.begin(), named);
  }
  nlohmann::json toolkits = nlohmann::json::array();
  for (const CudaFind& find : finds) {
    toolkits.push_back(describe_toolkit(find, caller));
  }
  if (invocation.has("--json")) {
    print_json({{"folder", toolkits_dir(caller)}, {"toolkits", toolkits}});
    return 0;
  }
  if (toolkits.empty()) {
    fmt::print("No CUDA toolkit was found. `opkiln toolkit install` gets one.\n");
  }
  for (const nlohmann::json& toolkit : toolkits) {
    const auto field = [&](const char* name) { return toolkit[name].get<std::string>(); };
    const std::string problem = field("problem") + field("host_compiler_problem");
    fmt::print(
        "{:<5} {} ({})\n      {}\n", field("cuda"), field("path"), field("origin"),
        problem.empty() ? "host compiler " + field("host_compiler") : "unusable: " + problem);
  }
  return 0;
}

int run_toolkit_tool(const Invocation& invocation, const std::string& action) {
  Words arguments{action};
  if (invocation.has("--cuda")) {
    const std::string text = invocation.last("--cuda");
    if (!contains(text, ".")) {
      throw UsageError(fmt::format("--cuda takes a version such as 12.8, not '{}'", text));
    }
    arguments.push_back(cuda_version_name(parse_cuda_version(text)));
  }
  return become_python_tool(invocation, "toolkit " + action, "toolkit.py", arguments);
}

}  // namespace

std::vector<Subcommand> toolkit_commands() {
  const Option cuda{"--cuda", Option::value, "The CUDA version, such as 12.8; by default torch's"};
  return {
      {"toolkit install",
       "Get nvcc, CUDA's headers and a g++ for them, unless they are there; needs no root",
       "opkiln toolkit install\nopkiln toolkit install --cuda 12.8",
       {cuda},
       [](const Invocation& invocation) { return run_toolkit_tool(invocation, "install"); }},
      {"toolkit ls",
       "List the CUDA toolkits that are found here",
       "opkiln toolkit ls",
       {k_json_option},
       list_toolkits},
      {"toolkit path",
       "Print the folder of the toolkit that matches, for CUDA_HOME",
       "opkiln toolkit path",
       {cuda},
       [](const Invocation& invocation) { return run_toolkit_tool(invocation, "path"); }},
  };
}

}  // namespace opkiln::daemon
