#include "tests/simulator/gpu/settings.hpp"

#include <cstdlib>

namespace simulator {

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<std::string> comma_separated(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    const std::string& word = words.emplace_back(text.substr(0, text.find(',')));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
  }
  return words;
}

int driver_version() { return std::atoi(setting("SIMULATOR_DRIVER_VERSION", "13000").c_str()); }

Launches launches_named(std::string_view name) {
  require(name == "run" || name == "run-or-drop" || name == "drop", CUDA_ERROR_INVALID_VALUE,
          "launches can be run, run-or-drop or drop, but not {}", name);
  return name == "run" ? Launches::run : name == "drop" ? Launches::drop : Launches::run_or_drop;
}

Checks chosen_checks() {
  Checks checks;
  for (const std::string& name : comma_separated(setting("SIMULATOR_UNCHECKED"))) {
    bool* check = name == "barriers"        ? &checks.barriers
                  : name == "races"         ? &checks.races
                  : name == "streams"       ? &checks.streams
                  : name == "uninitialised" ? &checks.uninitialised
                                            : nullptr;
    require(check != nullptr, CUDA_ERROR_INVALID_VALUE, "there is no check named {}", name);
    *check = false;
  }
  return checks;
}

}  // namespace simulator
