// Remembers what was learnt about some files for as long as stat shows them unchanged.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace opkiln::daemon {

// Differs after any change to the files or folders. Nothing if one changed so lately that a further
// change could fall within the same tick of its file system's clock.
std::optional<std::string> settled_state(const std::vector<std::string>& paths);

template <class Value>
class FileMemo {
 public:
  // Thread-safe. `learn` runs unlocked, so that a slow one delays nobody else, and if it throws
  // nothing is remembered.
  template <class Learn>
  Value get(const std::vector<std::string>& paths, const Learn& learn) {
    const std::optional<std::string> state = settled_state(paths);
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
  std::map<std::vector<std::string>, std::pair<std::string, Value>> m_known;
};

}  // namespace opkiln::daemon
