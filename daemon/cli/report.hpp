#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace opkiln::daemon {

// Paths need not be UTF-8, as JSON must.
inline void print_json(const nlohmann::json& report) {
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace opkiln::daemon
