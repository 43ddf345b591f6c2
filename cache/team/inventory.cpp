#include "cache/team/inventory.hpp"

#include <atomic>

#include "base/parallel_for.hpp"
#include "cache/limits.hpp"
#include "cache/local/store.hpp"

namespace opkiln::cache {

Inventory::Inventory(const Access& access, Store& local, std::size_t most_keys,
                     const Words& packages)
    : m_access(access) {
  const std::optional<std::set<Digest>> listed = open().keys();
  std::set<Digest> keys = listed.value_or(std::set<Digest>());
  if (!listed) {
    local.for_each_row([&](const Row& row) { keys.insert(row.id.key); });
    Words lists{k_withdrawals_list};
    std::ranges::transform(packages, std::back_inserter(lists), wheels_list);
    for (const std::string& list : lists) {
      for (const std::string& item : open().read_list(list)) {
        keys.insert(Digest::from_hex(item.substr(0, item.find(' '))).value_or(Digest()));
      }
    }
  }
  m_can_list = listed.has_value();
  m_is_whole = m_can_list && keys.size() <= most_keys;
  while (keys.size() > most_keys) {
    keys.erase(keys.begin());
  }
  std::mutex mutex;
  for_each(keys, [&](TeamStore& team, const Digest& key) {
    std::vector<TeamRecord> found = team.survey(key);
    const std::lock_guard lock(mutex);
    append(m_records, found);
  });
  std::ranges::sort(m_records, std::greater(), &TeamRecord::published);
}

// Also those that older releases left, which kept no list.
void Inventory::list_withdrawals(const std::vector<TeamRecord>& chosen, bool withdraws,
                                 const SigningKey& key) const {
  Words added;
  Words lifted;
  for (const TeamRecord& each : m_records) {
    if (is_withdrawal(*each.record)) {
      added.push_back(withdrawal_item(*each.record));
    }
  }
  for (const TeamRecord& each : chosen) {
    if (is_withdrawal(*each.record)) {
      lifted.push_back(withdrawal_item(*each.record));
    } else if (withdraws) {
      added.push_back(withdrawal_item(withdrawal_of(*each.record)));
    }
  }
  open().amend_list(k_withdrawals_list, added, lifted, key);
}

std::size_t Inventory::remove(const std::vector<TeamRecord>& chosen, bool withdraws) {
  std::optional<SigningKey> key;
  if (withdraws || !m_access.signing_key.empty()) {
    key = SigningKey::read_private(m_access.signing_key);
    list_withdrawals(chosen, withdraws, *key);  // First, so that none is ever left unlisted.
  }
  std::set<Digest> ids;
  std::set<Digest> keys;
  std::set<Digest> artifacts;
  std::map<Digest, std::vector<SignedRecord>> withdrawals;
  for (const TeamRecord& each : chosen) {
    const Record& record = *each.record;
    keys.insert(record.key);
    std::vector<SignedRecord>& of_key = withdrawals[record.key];
    if (!is_withdrawal(record)) {
      artifacts.insert(record.artifact);
    }
    if (ids.insert(record.id()).second && withdraws && !is_withdrawal(record)) {
      of_key.push_back(SignedRecord::sign(withdrawal_of(record), *key));
    }
  }
  const auto is_chosen = [&](const Record& record) { return ids.contains(record.id()); };
  for_each(keys, [&](TeamStore& team, const Digest& each) {
    team.remove(each, is_chosen, withdrawals.at(each));
  });

  // Other records may share an artifact, and only a whole listing shows that none does.
  std::erase_if(m_records, [&](const TeamRecord& each) { return is_chosen(*each.record); });
  std::ranges::for_each(m_records, [&](auto& each) { artifacts.erase(each.record->artifact); });
  std::atomic<std::size_t> left = artifacts.size();
  for_each(m_is_whole ? artifacts : std::set<Digest>(), [&](TeamStore& team, const Digest& each) {
    left -= team.remove_artifact(each) ? 1 : 0;
  });
  return left;
}

void Inventory::for_each(const std::set<Digest>& digests,
                         const std::function<void(TeamStore&, const Digest&)>& work) const {
  const std::vector<Digest> all(digests.begin(), digests.end());
  parallel_for(all.size(), k_transfers_at_once, [&](std::size_t index) {
    TeamStore team = open();
    work(team, all[index]);
  });
}

TeamStore Inventory::open() const {
  return {Remote::signed_in(m_access), RetryPolicy::of(m_access, 5, 5)};
}

}  // namespace opkiln::cache
