#pragma once

#include <set>

#include "cache/record.hpp"

namespace opkiln::daemon {

// As pip compares them, so that flash-attn names the wheel and the objects of flash_attn.
std::string normalized_package_name(std::string name);

// The ops, packages and record ids that a command line names.
class RecordNames {
 public:
  explicit RecordNames(Words names) : m_names(std::move(names)) {}

  bool empty() const { return m_names.empty(); }
  bool has(const cache::Record& record, bool needs_id = false);
  // Throws Error, saying that nothing was `done`, for a name that `has` never matched.
  void require_all_met(const char* done, const char* listing = "opkiln ls") const;

 private:
  Words m_names;
  std::set<std::string> m_met;
};

}  // namespace opkiln::daemon
