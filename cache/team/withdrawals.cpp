#include "cache/team/withdrawals.hpp"

#include <unistd.h>

#include <utility>

#include "cache/local/folder.hpp"
#include "cache/local/store.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr const char* k_markers_folder = "/withdrawn/";
constexpr std::chrono::seconds k_access_lifetime{10};
constexpr std::chrono::hours k_followed_without_callers{1};

std::string withdrawal_marker(Store& store, const std::string& id) {
  return store.database().directory() + k_markers_folder + id;
}

std::vector<Row> withdrawn_rows(Store& store, const Digest& key, const std::set<std::string>& ids) {
  return filtered(store.rows_of_key(key), [&](const Row& row) {
    const std::string id = row.record->id().hex();
    return ids.contains(id) &&
           !(row.signature.signer.empty() && is_present(withdrawal_marker(store, id)));
  });
}

}  // namespace

void drop_withdrawn(Store& store, const Digest& key, const std::set<std::string>& ids) {
  std::map<std::string, std::string> kinds;
  for (const Row& row : withdrawn_rows(store, key, ids)) {
    store.remove(row);
    kinds[row.record->id().hex()] = row.record->kind;
  }
  for (const std::string& id : ids) {
    if (Digest::from_hex(id) && (kinds.contains(id) || !is_present(withdrawal_marker(store, id)))) {
      make_private_folder(store.database().directory());
      make_private_folder(parent_of(withdrawal_marker(store, id)));
      write_file(withdrawal_marker(store, id), kinds[id]);
    }
  }
}

Words dropped_as_withdrawn(const std::string& store, const std::string& kind) {
  const auto is_of_kind = [&](auto& marker) { return head_of_file(marker, kind.size()) == kind; };
  return transformed(filtered(paths_in(store + k_markers_folder), is_of_kind), name_of);
}

void forget_withdrawal(Store& store, const Digest& id) {
  unlink(withdrawal_marker(store, id.hex()).c_str());
}

void WithdrawalWatch::follow(const Access& access) {
  if (access.remote.empty() || (access.trusted_keys.empty() && access.signing_key.empty())) {
    return;
  }
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(m_mutex);
  std::shared_ptr<Followed>& known = m_followed[join(
      Words{access.remote, access.base_cache, access.signing_key} + access.trusted_keys, "\n")];
  const bool is_new = !known;
  const std::shared_ptr<Followed> followed = is_new ? known = std::make_shared<Followed>() : known;
  if (is_new || now - followed->access_time > k_access_lifetime) {
    followed->access = access;
    followed->access.warn = nullptr;  // The caller will be gone.
    followed->access_time = now;
  }
  if (is_new) {
    followed->next_check = now + access.withdrawal_interval;
    m_wake.notify_all();
  }
  if (!m_thread.joinable()) {
    try {
      m_thread = std::jthread([this](const std::stop_token& stop) { check_regularly(stop); });
    } catch (const std::system_error&) {
      // At a limit on threads. The next lookup tries again.
    }
  }
  lock.unlock();

  const std::lock_guard first_check(followed->first_check);
  try {
    if (!std::exchange(followed->is_checked, true) && has_records(access)) {
      m_fetcher.consult(access, false, [&](TeamStore& team) { return check(access, team), true; });
    }
  } catch (const Error&) {
    // A wrong setting or a broken local store, which the lookup itself reports.
  }
}

void WithdrawalWatch::apply(const Access& access, const Digest& key, const TeamStore& team) {
  if (team.withdrawn().empty()) {
    return;
  }
  const std::vector<std::shared_ptr<Store>> stores = m_stores(access);
  const auto logging_faults = [&](const auto& work) {
    try {
      work();
    } catch (const std::runtime_error& error) {
      m_log(error.what());
    }
  };
  logging_faults([&] { drop_withdrawn(*stores[0], key, team.withdrawn()); });
  for (const std::shared_ptr<Store>& store : stores) {
    logging_faults([&] {
      for (const Row& row : withdrawn_rows(*store, key, team.withdrawn())) {
        const std::lock_guard lock(m_mutex);
        m_hidden.emplace(store->database().directory(), row.id);
      }
    });
  }
}

bool WithdrawalWatch::hides(Store& store, const RowId& row) {
  const std::lock_guard lock(m_mutex);
  return !m_hidden.empty() && m_hidden.contains({store.database().directory(), row});
}

bool WithdrawalWatch::has_records(const Access& access) const {
  return std::ranges::any_of(m_stores(access),
                             [](auto& store) { return store->usage().records > 0; });
}

bool WithdrawalWatch::holds(const Access& access, const Digest& key, const std::string& id) {
  return std::ranges::any_of(m_stores(access), [&](const std::shared_ptr<Store>& store) {
    return std::ranges::any_of(withdrawn_rows(*store, key, {id}),
                               [&](const Row& row) { return !hides(*store, row.id); });
  });
}

// The list is only a hint. A withdrawal counts if a trusted key signed it, and it is still there.
void WithdrawalWatch::check(const Access& access, TeamStore& team) {
  Trust trust(access);
  for (const std::string& item : team.read_list(k_withdrawals_list)) {
    const Words key_and_id = split(item, " ");
    const auto key = key_and_id.size() == 2 ? Digest::from_hex(key_and_id[0]) : std::nullopt;
    if (key && holds(access, *key, key_and_id[1])) {
      team.records(*key, trust);
      apply(access, *key, team);
    }
  }
}

void WithdrawalWatch::check_regularly(const std::stop_token& stop) {
  std::unique_lock lock(m_mutex);
  while (m_wake.wait(lock, stop, [&] { return !m_followed.empty(); }) && !stop.stop_requested()) {
    const auto next = std::ranges::min_element(m_followed, {},
                                               [](auto& each) { return each.second->next_check; });
    Followed& followed = *next->second;
    if (Clock::now() < followed.next_check) {
      m_wake.wait_until(lock, stop, followed.next_check,
                        [&, count = m_followed.size()] { return m_followed.size() != count; });
    } else if (Clock::now() - followed.access_time > k_followed_without_callers) {
      m_followed.erase(next);
    } else {
      const Access access = followed.access;
      followed.next_check = Clock::now() + access.withdrawal_interval;
      lock.unlock();
      try {
        TeamStore team(Remote::signed_in(access), RetryPolicy::of(access, 5, 5, stop));
        check(access, team);
      } catch (const std::exception& error) {
        m_log(fmt::format("cannot check the remote cache for withdrawals: {}", error.what()));
      }
      lock.lock();
    }
  }
}

}  // namespace opkiln::cache
