#pragma once

#include <map>
#include <mutex>

#include "cache/team/team_store.hpp"

namespace opkiln::cache {

class Store;

// Lookups in callers' team stores. A store that fails costs one wait and one warning, and is then
// left alone for a while.
class Fetcher {
 public:
  // Returns whether it found anything.
  using Look = std::function<bool(TeamStore&)>;

  struct Failure {
    std::string text;
    Clock::time_point time;
    bool is_outage = false;
    bool has_insisted = false;
  };

  Fetcher(Store& local, Report log) : m_local(local), m_log(std::move(log)) {}

  // One who cannot compile `insists`, and waits longer. Throws only for a wrong setting.
  void consult(const Access& access, bool insists, const Look& look);

  // What has lately gone wrong with the caller's store. It has no text if nothing has.
  Failure latest_failure(const Access& access);

 private:
  void note(const Access& access, const Failure& failure);
  void report_miss(const Access& access, const std::string& root, const Remark& remark);

  Store& m_local;
  Report m_log;

  std::mutex m_mutex;
  std::map<Digest, Failure> m_failures;  // By Remote::identity().
};

}  // namespace opkiln::cache
