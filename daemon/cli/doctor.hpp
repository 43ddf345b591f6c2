// `opkiln doctor` is a list of sections. Each examines one thing, and writes it both ways.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "client/protocol/caller.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::daemon {

struct DoctorSection {
  const client::Caller& caller;
  const client::Settings& settings;
  nlohmann::json& json;
  std::vector<std::pair<std::string, std::string>> rows;
  Words problems;  // Each with its remedy. Any makes the exit status 1.
  Words warnings;  // What opkiln itself does not suffer from.
};

// Text shows only what is set, while JSON always has the same members.
void note(DoctorSection& section, const std::string& name, const nlohmann::json& value);

void examine_torch(DoctorSection& section);
void examine_cuda(DoctorSection& section);
void examine_packages(DoctorSection& section);
void examine_team(DoctorSection& section);

}  // namespace opkiln::daemon
