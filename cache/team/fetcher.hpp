#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "cache/team/team_store.hpp"

namespace opkiln::cache {

class Store;

// Lookups in callers' team stores. A store that fails costs one timeout and one warning, and is
// then left alone for a while. Throws only for a wrong setting.
class Fetcher {
 public:
  Fetcher(Store& counters, Report log) : m_counters(counters), m_log(std::move(log)) {}

  std::optional<TeamEntry> find(const Access& access, Trust& trust, const Digest& key,
                                const Rank& rank);
  std::vector<TeamRecord> records(const Access& access, Trust& trust, const Digest& key);

 private:
  // `look` returns whether it found anything.
  void consult(const Access& access, const std::function<bool(TeamStore&)>& look);
  bool is_cooling_down(const Access& access, const Remote& remote);
  void cool_down(const Access& access, const Remote& remote, const std::string& cause);

  Store& m_counters;
  Report m_log;

  std::mutex m_mutex;
  std::map<Digest, Clock::time_point> m_last_faults;  // By Remote::identity().
};

}  // namespace opkiln::cache
