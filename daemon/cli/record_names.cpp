#include "daemon/cli/record_names.hpp"

#include "base/error.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_shortest_id = 8;

bool is_called(const cache::Record& record, const std::string& name) {
  const bool is_package = record.kind == cache::k_wheel_kind || record.kind == "command";
  return record.op == name ||
         (is_package && normalized_package_name(record.op) == normalized_package_name(name));
}

}  // namespace

std::string normalized_package_name(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return join(split(name, "-_."), "-");
}

bool RecordNames::has(const cache::Record& record, bool needs_id) {
  const std::string id = record.id().hex();
  bool is_named = false;
  for (const std::string& name : m_names) {
    if ((!needs_id && is_called(record, name)) ||
        (name.size() >= k_shortest_id && id.starts_with(name))) {
      is_named = true;
      m_met.insert(name);
    }
  }
  return is_named;
}

void RecordNames::require_all_met(const char* done, const char* listing) const {
  for (const std::string& name : m_names) {
    if (!m_met.contains(name)) {
      fail("no record has the op or id '{}', so nothing was {}. See `{}`.", name, done, listing);
    }
  }
}

}  // namespace opkiln::daemon
