// Only Python can find and try the frameworks, so this presents what a script reports.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/cli/doctor.hpp"

namespace opkiln::daemon {
namespace {

using nlohmann::json;

json report_of_frameworks(const std::string& python, const client::Caller& caller) {
  const std::string script = client::installation().prefix + "/_frameworks/tools/examine.py";
  const Outcome outcome = run({.arguments = {python, script},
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
              : fmt::format("opkiln does not cover it: rebuild {} for this torch.", framework);
  section.problems.push_back(fmt::format("{} {}\n{}", name, state, remedy));
}

}  // namespace

void examine_frameworks(DoctorSection& section) {
  section.json = {{"enabled", false}, {"apex", false}, {"found", json::array()}};
  const auto python = variable(section.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    section.rows.emplace_back("found", "not examined; run `python -m opkiln doctor` for that");
    return;
  }
  section.json = report_of_frameworks(*python, section.caller);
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
}

}  // namespace opkiln::daemon
