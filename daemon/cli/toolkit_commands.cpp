// `toolkit ls` shows what the daemon would find. `install` and `path` are in the Python package,
// which knows torch and its installer, and they read what `ls` prints.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/file.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/report.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/proof.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"
#include "daemon/toolchain/cuda/view.hpp"

namespace opkiln::daemon {
namespace {

// Ours are known by their links, since what is behind a link may be laid out anew.
std::string stable_name(const std::string& home, const client::Caller& caller) {
  const Words links = installed_tools(caller, "cuda-");
  const auto link = std::ranges::find(links, home, real_path);
  return link == links.end() ? home : *link;
}

nlohmann::json toolkit_json(const Toolkit& toolkit, const client::Caller& caller) {
  const CudaInstall& nvcc = toolkit.nvcc;
  const std::string problem = toolkit.problem.empty() ? toolkit.missing : toolkit.problem;
  nlohmann::json json{{"cuda", nvcc.version == 0 ? "" : cuda_version_name(nvcc.version)},
                      {"path", stable_name(toolkit_home(toolkit.nvcc), caller)},
                      {"origin", nvcc.origin},
                      {"problem", problem},
                      {"has_libraries", toolkit.has_libraries},
                      {"host_compiler", ""},
                      {"host_compiler_problem", ""},
                      {"proved", false}};
  if (!toolkit.problem.empty()) {
    return json;
  }
  try {
    const std::string compiler = choose_host_compiler(nvcc, caller, {});
    const std::optional<std::string> failure = proof_failure(nvcc.path, compiler, caller);
    if (failure && !failure->empty()) {
      fail("it fails with {}, which you have named as its host compiler ({})", compiler, *failure);
    }
    json["host_compiler"] = compiler;
    json["proved"] = failure.has_value();
  } catch (const Error& error) {
    json["host_compiler_problem"] = error.what();
  }
  return json;
}

std::optional<Toolkit> chosen_toolkit(const Invocation& invocation) {
  if (!invocation.has("--cuda")) {
    return toolkit_for_builds(invocation.caller);
  }
  const int cuda = parse_cuda_version(invocation.last("--cuda"));
  return choose_toolkit(invocation.caller, {.cuda = cuda, .is_exact = true});
}

// One that fails is no longer chosen, and then the next has its turn.
void prove_chosen_toolkit(const Invocation& invocation) {
  for (const Toolkit& toolkit : find_toolkits(invocation.caller)) {
    retry_failed_proofs(toolkit.nvcc, invocation.caller);
  }
  std::string last;
  for (std::optional<Toolkit> chosen; (chosen = chosen_toolkit(invocation)) &&
                                      chosen->nvcc.version != 0 && chosen->nvcc.path != last;) {
    if (chosen->nvcc.origin == "OPKILN_NVCC") {
      retry_failed_proofs(chosen->nvcc, invocation.caller);  // No search may find it.
    }
    prove(chosen->nvcc, invocation.caller);
    last = chosen->nvcc.path;
  }
}

int list_toolkits(const Invocation& invocation) {
  const client::Caller& caller = invocation.caller;
  if (invocation.has("--prove")) {
    prove_chosen_toolkit(invocation);
  }
  std::vector<Toolkit> found = find_toolkits(caller);
  const std::optional<Toolkit> chosen = chosen_toolkit(invocation);
  const auto is_chosen = [&](auto& each) { return chosen && each.nvcc.path == chosen->nvcc.path; };
  if (chosen && !invocation.has("--cuda") && !client::read_settings(caller).nvcc.empty()) {
    std::erase_if(found, is_chosen);
    found.insert(found.begin(), *chosen);
  }
  nlohmann::json toolkits = nlohmann::json::array();
  for (const Toolkit& toolkit : found) {
    toolkits.push_back(toolkit_json(toolkit, caller));
    toolkits.back()["chosen"] = is_chosen(toolkit);
  }
  if (invocation.has("--json")) {
    const std::string home =
        chosen && chosen->problem.empty() ? toolkit_view(chosen->nvcc, caller) : "";
    print_json({{"folder", toolkits_dir(caller)},
                {"cuda_home", home.empty() ? "" : stable_name(home, caller)},
                {"toolkits", toolkits}});
    return 0;
  }
  if (toolkits.empty()) {
    fmt::print("No CUDA toolkit was found. `opkiln toolkit install` gets one.\n");
  }
  for (const nlohmann::json& toolkit : toolkits) {
    const auto field = [&](const char* name) { return toolkit[name].get<std::string>(); };
    const std::string problem =
        field(field("problem").empty() ? "host_compiler_problem" : "problem");
    fmt::print(
        "{:<5} {} ({}){}\n      {}\n", field("cuda"), field("path"), field("origin"),
        toolkit["chosen"] ? ", chosen for builds" : "",
        problem.empty() ? "host compiler " + field("host_compiler") : "unusable: " + problem);
  }
  return 0;
}

}  // namespace

std::vector<Subcommand> toolkit_commands() {
  const Option cuda{"--cuda", Option::value, "The CUDA version, such as 12.8; by default torch's"};
  return {
      {"toolkit install",
       "Get nvcc, CUDA's headers and a g++ for them, unless they are there; needs no root",
       "opkiln toolkit install\nopkiln toolkit install --cuda 12.8",
       {cuda},
       leave_to_python},
      {"toolkit ls",
       "List the CUDA toolkits that are found here",
       "opkiln toolkit ls\nopkiln toolkit ls --prove",
       {cuda,
        {"--prove", Option::flag,
         "Compile and link a kernel with the chosen one if it never has, and with any that failed"},
        k_json_option},
       list_toolkits},
      {"toolkit path",
       "Print the folder of the toolkit that matches, for CUDA_HOME",
       "opkiln toolkit path",
       {cuda},
       leave_to_python},
  };
}

}  // namespace opkiln::daemon
