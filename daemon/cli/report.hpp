#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace opkiln::daemon {

inline std::string readable_size(std::uint64_t bytes) {
  auto size = static_cast<double>(bytes);
  const char* unit = "KMGT";
  for (size /= 1024; size >= 1024 && unit[1] != '\0'; size /= 1024) {
    ++unit;
  }
  return fmt::format("{:.1f} {}iB", size, *unit);
}

// Paths need not be UTF-8, as JSON must.
inline void print_json(const nlohmann::json& report) {
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace opkiln::daemon
