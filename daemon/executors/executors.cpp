#include "daemon/executors/executors.hpp"

namespace opkiln::daemon {
namespace {

// By their names in OPKILN_EXECUTOR.
constexpr std::pair<const char*, const Executor& (*)()> k_executors[] = {{"slurm", slurm_executor},
                                                                         {"ray", ray_executor}};

}  // namespace

const Executor* find_executor(const std::string& setting) {
  Words known{"local"};
  for (const auto& [name, executor] : k_executors) {
    if (setting == name) {
      return &executor();
    }
    known.emplace_back(name);
  }
  if (setting != "local") {
    fail("OPKILN_EXECUTOR is '{}', but must be one of {}.", setting, join(known, ", "));
  }
  return nullptr;
}

int run_executor_helper(const std::string& setting, const Words& arguments) {
  const Executor* executor = find_executor(setting);
  return executor == nullptr ? 1 : executor->run_helper(arguments);
}

std::string scheduler_rank(const Environment& environment) {
  for (const auto& [name, executor] : k_executors) {
    if (std::string rank = executor().rank(environment); !rank.empty()) {
      return rank;
    }
  }
  return "";
}

}  // namespace opkiln::daemon
