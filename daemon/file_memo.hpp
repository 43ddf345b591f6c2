// Remembers what was learnt about some files for as long as stat shows them unchanged.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/file_digests.hpp"

namespace opkiln::daemon {

template <class Value>
class FileMemo {
 public:
  // Thread-safe. `learn` runs unlocked, so that a slow one delays nobody else, and if it throws
  // nothing is remembered.
  template <class Learn>
  Value get(const std::vector<std::string>& paths, const Learn& learn) {
    const std::optional<Stamps> state = settled_stamps(paths);
    if (!state) {
      return learn();
    }
    {
      const std::scoped_lock lock(m_mutex);
      if (const auto known = m_known.find(paths);
          known != m_known.end() && known->second.first == *state) {
        return known->second.second;
      }
    }
    Value value = learn();
    const std::scoped_lock lock(m_mutex);
    if (m_known.size() >= k_capacity) {
      m_known.clear();
    }
    m_known[paths] = {*state, value};
    return value;
  }

 private:
  static constexpr std::size_t k_capacity = 1024;

  std::mutex m_mutex;
  std::map<std::vector<std::string>, std::pair<Stamps, Value>> m_known;
};

}  // namespace opkiln::daemon
