// The SIMULATOR_ variables of docs/contributing/testing.md.
#pragma once

#include <vector>

#include "tests/simulator/core/launch.hpp"

namespace simulator {

enum class Launches : u8 { run, run_or_drop, drop };

std::string setting(const char* name, const char* otherwise = "");
std::vector<std::string> comma_separated(std::string_view text);

// 13000 for CUDA 13.0.
int driver_version();
Launches launches_named(std::string_view name);
Checks chosen_checks();

}  // namespace simulator
