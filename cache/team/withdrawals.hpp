// Carries a team store's withdrawals over to the stores on this machine.
//
// What this machine built before it learnt of a withdrawal goes too. What it builds afterwards
// stays, or each load would compile; a file in the store's `withdrawn` folder tells the two apart.
// It holds the record's kind, if there was one to drop.
#pragma once

#include <condition_variable>
#include <thread>

#include "cache/local/tables.hpp"
#include "cache/team/fetcher.hpp"

namespace opkiln::cache {

// Removes the records of that key that have these ids. Throws Error.
void drop_withdrawn(Store& store, const Digest& key, const std::set<std::string>& ids);
// The ids of the withdrawn records that a store has dropped, of kinds that start so.
Words dropped_as_withdrawn(const std::string& store, const std::string& kind);
// For a record that the team store has taken again.
void forget_withdrawal(Store& store, const Digest& id);

class WithdrawalWatch {
 public:
  // The stores that a caller reads, the local one first.
  using Stores = std::function<std::vector<std::shared_ptr<Store>>(const Access&)>;

  WithdrawalWatch(Stores stores, Fetcher& fetcher, Report log)
      : m_stores(std::move(stores)), m_fetcher(fetcher), m_log(std::move(log)) {}

  // Call before each lookup. Only the first for a team store waits for a check, and later checks
  // run in the background.
  void follow(const Access& access);

  // Acts on the withdrawals that `team` met when it was asked about `key`.
  void apply(const Access& access, const Digest& key, const TeamStore& team);

  // Whether it is withdrawn, and lies in a store that could not be changed.
  bool hides(Store& store, const RowId& row);

 private:
  struct Followed {
    std::mutex first_check;
    bool is_checked = false;
    // The rest is guarded by m_mutex.
    Access access;  // Of a recent caller, for its credentials.
    Clock::time_point access_time;
    Clock::time_point next_check;
  };

  bool has_records(const Access& access) const;
  bool holds(const Access& access, const Digest& key, const std::string& id);
  void check(const Access& access, TeamStore& team);
  void check_regularly(const std::stop_token& stop);

  Stores m_stores;
  Fetcher& m_fetcher;
  Report m_log;

  std::mutex m_mutex;
  std::condition_variable_any m_wake;
  std::map<std::string, std::shared_ptr<Followed>> m_followed;
  std::set<std::pair<std::string, RowId>> m_hidden;  // With the store's folder.
  std::jthread m_thread;                             // Last, so that it stops first.
};

}  // namespace opkiln::cache
