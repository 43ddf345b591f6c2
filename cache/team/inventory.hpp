// A whole team store, for those who look after it.
#pragma once

#include "cache/team/team_store.hpp"

namespace opkiln::cache {

class Store;

// Every call may throw RemoteFault.
class Inventory {
 public:
  // Reads at most that many keys. Of a store that cannot be listed, it reads those of `local`,
  // of withdrawals, and of those packages' wheels.
  Inventory(const Access& access, Store& local, std::size_t most_keys = SIZE_MAX,
            const Words& packages = {});

  bool can_list() const { return m_can_list; }
  // Newest first, with the withdrawals.
  const std::vector<TeamRecord>& records() const { return m_records; }

  // A withdrawal needs the signing key. Returns how many artifacts it could not delete.
  std::size_t remove(const std::vector<TeamRecord>& chosen, bool withdraws);

 private:
  void list_withdrawals(const std::vector<TeamRecord>& chosen, bool withdraws,
                        const SigningKey& key) const;
  void for_each(const std::set<Digest>& digests,
                const std::function<void(TeamStore&, const Digest&)>& work) const;
  TeamStore open() const;

  const Access& m_access;
  bool m_can_list = false;
  bool m_is_whole = false;
  std::vector<TeamRecord> m_records;
};

}  // namespace opkiln::cache
