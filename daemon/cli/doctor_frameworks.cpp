// Only Python can find the frameworks and other packages, so this presents what a script reports.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "client/protocol/installation.hpp"
#include "client/runtime/gpus.hpp"
#include "daemon/cli/doctor.hpp"
#include "daemon/toolchain/cuda/arch.hpp"
#include "daemon/toolchain/cuda/compatibility.hpp"

namespace opkiln::daemon {
namespace {

using nlohmann::json;

json report_of_frameworks(const std::string& python, const client::Caller& caller, bool has_gpu) {
  const std::string script = client::installation().prefix + "/_cli/examine.py";
  const Outcome outcome =
      run({.arguments = has_gpu ? Words{python, script, "--targets"} : Words{python, script},
           .environment = caller.environment,
           .directory = caller.directory,
           .timeout = Seconds{600}});
  const Words lines = split(outcome.output, "\n");
  if (outcome.status != 0 || lines.empty() || !json::accept(lines.back())) {
    fail("{} could not examine its frameworks:\n{}", python, outcome.output);
  }
  return json::parse(lines.back());
}

void show_extension(DoctorSection& section, const std::string& framework, const json& extension) {
  const std::string name = extension["name"];
  const bool covered = extension["covered"];
  const bool works = extension["fault"].is_null();
  const std::string state = works ? "loads" : "is broken: " + extension["fault"].get<std::string>();
  section.rows.emplace_back(
      "", fmt::format("{} ({} by opkiln) {}", name, covered ? "covered" : "not covered", state));
  if (works || (covered && section.json["enabled"])) {
    return;
  }
  const std::string remedy =
      covered ? "opkiln covers it: use `opkiln run -- COMMAND` or `opkiln enable`."
              : fmt::format("opkiln does not cover it: run `opkiln repair {}`.", framework);
  section.problems.push_back(fmt::format("{} {}\n{}", name, state, remedy));
}

// Empty if each GPU can run some of the package's device code.
std::string gpu_misfit(const Words& targets, const std::vector<client::GpuInfo>& gpus) {
  for (const client::GpuInfo& gpu : gpus) {
    const auto serves = [&](const std::string& name) {
      const std::optional<Arch> target = parse_target(name);
      return !target || target_serves(*target, {gpu.capability});
    };
    if (!targets.empty() && std::ranges::none_of(targets, serves)) {
      return fmt::format(
          "was built for another GPU: it has code for {}, and none that {} (compute capability {}) "
          "can run",
          join(targets, " "), gpu.name, capability_name(gpu.capability));
    }
  }
  return "";
}

void show_package(DoctorSection& section, json& package, const std::vector<client::GpuInfo>& gpus) {
  const std::string title = fmt::format("{} {}", package["name"].get<std::string>(),
                                        package["version"].get<std::string>());
  const Words targets = package["targets"];
  if (const std::string misfit = gpu_misfit(targets, gpus);
      !misfit.empty() && package["fault"].is_null()) {
    // Packages add such kernels as a faster path for one GPU, and do without them elsewhere.
    if (std::ranges::all_of(targets, [](const std::string& name) { return name.back() > '9'; })) {
      section.rows.emplace_back(
          "", fmt::format("{} has kernels only for {}", title, join(targets, " ")));
      return;
    }
    package["fault"] = misfit;
  }
  if (!package["fault"].is_null()) {
    section.rows.emplace_back("", title + " does not fit this environment");
    section.problems.push_back(fmt::format("{} {}.\n{}", title, package["fault"].get<std::string>(),
                                           package["remedy"].get<std::string>()));
  }
}

}  // namespace

void examine_frameworks(DoctorSection& section) {
  section.json = {
      {"enabled", false}, {"apex", false}, {"found", json::array()}, {"packages", json::array()}};
  const auto python = variable(section.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    section.rows.emplace_back("found", "not examined; run `python -m opkiln doctor` for that");
    return;
  }
  const std::vector<client::GpuInfo> gpus = client::list_gpus().gpus;
  section.json = report_of_frameworks(*python, section.caller, !gpus.empty());
  section.rows.emplace_back("hooks", !section.json["enabled"] ? "only under `opkiln run`"
                                     : section.json["apex"]   ? "enabled, with apex"
                                                              : "enabled");
  if (section.json["found"].empty()) {
    section.rows.emplace_back("found", "none of ColossalAI, DeepSpeed and apex");
  }
  for (const json& framework : section.json["found"]) {
    const std::string name = framework["name"];
    const std::string version = framework["version"].is_null() ? "a copy" : framework["version"];
    section.rows.emplace_back(
        name, fmt::format("{} in {}", version, framework["folder"].get<std::string>()));
    if (framework["extensions"].empty()) {
      section.rows.emplace_back("", "no prebuilt extensions; opkiln covers its optimizers");
    }
    for (const json& extension : framework["extensions"]) {
      show_extension(section, name, extension);
    }
  }
  section.rows.emplace_back("packages", fmt::format("{} with libraries that use torch or CUDA",
                                                    section.json["packages"].size()));
  for (json& package : section.json["packages"]) {
    show_package(section, package, gpus);
  }
}

}  // namespace opkiln::daemon
