// Only Python can find an environment's packages, so _cli/doctor.py writes this section.
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/process.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/cli/doctor.hpp"

namespace opkiln::daemon {

void examine_packages(DoctorSection& section) {
  const auto none = nlohmann::json::array();
  section.json = {
      {"enabled", false}, {"apex", false}, {"found", none}, {"packages", none}, {"broken", none}};
  const auto python = variable(section.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    section.rows.emplace_back("found", "not examined; run `python -m opkiln doctor` for that");
    return;
  }
  const Outcome outcome =
      run({.arguments = {*python, client::installation().prefix + "/_cli/doctor.py"},
           .environment = section.caller.environment,
           .directory = section.caller.directory,
           .timeout = Seconds{600}});
  const Words lines = split(outcome.output, "\n");
  if (outcome.status != 0 || lines.empty() || !nlohmann::json::accept(lines.back())) {
    fail("{} could not examine its packages:\n{}", *python, outcome.output);
  }
  section.json = nlohmann::json::parse(lines.back());
  section.json["rows"].get_to(section.rows);
  section.json["problems"].get_to(section.problems);
  section.json.erase("rows");
  section.json.erase("problems");
}

}  // namespace opkiln::daemon
