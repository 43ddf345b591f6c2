// Finds records in the stores on this machine, and then in the team store.
#include "cache/cache.hpp"
#include "cache/compression.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {

// One call of find.
class Cache::Search {
 public:
  Search(Cache& owner, const Access& access, const Digest& key, const Rank& rank,
         const Destination& destination)
      : m_cache(owner), m_access(access), m_key(key), m_rank(rank), m_destination(destination) {}

  std::optional<Entry> on_this_machine() {
    const auto of_key = [&](Store& store) { return store.rows_of_key(m_key); };
    for (const StoredRow& row :
         in_rank_order(m_cache.trusted_rows(m_access, m_trust, of_key), m_rank)) {
      const bool is_own = row.signature.signer.empty();
      // It holds comments, so it cannot be published. A new build can.
      const bool is_outdated =
          m_access.prewarm && publishes(m_access) && row.record->version == 1 && is_own;
      Entry entry{.record = row.record, .is_foreign = !is_own};
      if (is_outdated || drop_if_withdrawn(row) || !deliver(row, entry)) {
        continue;
      }
      count_hit(Counter::local_hits, *row.record);
      if (row.store == m_cache.m_local) {
        row.store->note_use(row.id, m_access.prewarm);
        if ((m_access.prewarm || m_access.offers_earlier) && is_own) {
          publish_earlier_build(*row.record);
        }
      }
      return entry;
    }
    return std::nullopt;
  }

  // One at a time, so that a node's ranks download an artifact once.
  std::optional<Entry> in_team(Lookup lookup) {
    const std::string name =
        fmt::format("{} {} {}", m_key.hex(), static_cast<int>(lookup), m_access.remote);
    std::unique_lock lock(m_cache.m_mutex);
    const bool is_second = m_cache.m_fetching.contains(name);
    m_cache.m_fetch_ended.wait(lock, [&] { return m_cache.m_fetching.insert(name).second; });
    lock.unlock();
    const std::shared_ptr<void> however_it_ends(nullptr, [&](void*) {
      const std::lock_guard leaving(m_cache.m_mutex);
      m_cache.m_fetching.erase(name);
      m_cache.m_fetch_ended.notify_all();
    });
    std::optional<Entry> entry = is_second ? on_this_machine() : std::nullopt;
    return entry ? std::move(entry) : fetch(lookup);
  }

 private:
  std::optional<Entry> fetch(Lookup lookup) {
    std::optional<Entry> found;
    const auto receive = [&](const TeamRecord& shared, const Spool& compressed) {
      const Record& record = *shared.record;
      Entry entry{.record = shared.record, .is_foreign = true, .is_fetched = true};
      m_cache.m_deliverer.deliver(m_access, entry, m_destination, [&](const Sink& plain) {
        decompress_checked([&](const Sink& sink) { compressed.pour_into(sink); },
                           record.artifact_size, record.artifact, plain);
        return true;
      });
      count_hit(Counter::remote_hits, record);
      m_cache.warn_on_fault(m_access, [&] {
        m_cache.m_local->insert(NewRow(record, compressed, shared.signature, m_access.prewarm),
                                m_access.max_size);
      });
      found = std::move(entry);
    };
    m_cache.m_fetcher.consult(m_access, lookup == Lookup::insistent, [&](TeamStore& team) {
      if (!m_destination.path.empty()) {
        team.spool_in(parent_of(m_destination.path));  // The store may be full.
      }
      const bool has_found = team.fetch(m_key, m_trust, m_rank, receive);
      m_cache.m_withdrawals.apply(m_access, m_key, team);
      return has_found;
    });
    return found;
  }

  bool deliver(const StoredRow& row, Entry& entry) {
    return m_cache.m_deliverer.deliver_stored(
        m_access, entry, m_destination, [&](const Sink& sink) {
          bool is_sound = false;
          m_cache.warn_on_fault(m_access, [&] { is_sound = row.store->pour_artifact(row, sink); });
          return is_sound;
        });
  }

  // With time to spare, also finds the unlisted withdrawals of older releases.
  bool drop_if_withdrawn(const StoredRow& row) {
    bool is_withdrawn = false;
    if (m_access.is_ahead && !m_access.remote.empty() && !row.signature.signer.empty()) {
      m_cache.m_fetcher.consult(m_access, false, [&](TeamStore& team) {
        team.records(m_key, m_trust);
        m_cache.m_withdrawals.apply(m_access, m_key, team);
        is_withdrawn = team.withdrawn().contains(row.record->id().hex());
        return true;
      });
    }
    return is_withdrawn;
  }

  // The uploader finds out whether the team store lacks it.
  void publish_earlier_build(const Record& record) {
    m_cache.write_and_upload(m_access, record, [&](const std::string& queue) {
      if (!queue.empty()) {
        m_cache.m_local->write([&](Connection& connection) {
          tables::queue_upload(connection, queue, Upload::of(record));
        });
      }
    });
  }

  // A prewarm or its check spares no job a compile yet, so only its downloads count.
  void count_hit(Counter kind, const Record& record) const {
    if (!m_access.is_ahead || kind == Counter::remote_hits) {
      m_cache.m_local->count(kind);
    }
    if (!m_access.is_ahead) {
      m_cache.m_local->count(Counter::saved_ms, static_cast<std::int64_t>(record.compile_ms));
    }
  }

  Cache& m_cache;
  const Access& m_access;
  const Digest& m_key;
  const Rank& m_rank;
  const Destination& m_destination;
  Trust m_trust{m_access};
};

std::optional<Entry> Cache::find(const Access& access, const Digest& key, const Rank& rank,
                                 Lookup lookup, const Destination& destination) {
  m_withdrawals.follow(access);
  if (publishes(access)) {
    m_uploader->resume(access);
  }
  Search search(*this, access, key, rank, destination);
  std::optional<Entry> entry = search.on_this_machine();
  return entry || lookup == Lookup::local || access.remote.empty() ? std::move(entry)
                                                                   : search.in_team(lookup);
}

std::vector<Record> Cache::records_of_key(const Access& access, const Digest& key, Lookup lookup) {
  return transformed(list_key(access, key, lookup), &ListedRecord::record);
}

std::vector<ListedRecord> Cache::list_key(const Access& access, const Digest& key, Lookup lookup) {
  m_withdrawals.follow(access);
  Trust trust(access);
  std::vector<TeamRecord> shared;
  if (lookup != Lookup::local && !access.remote.empty()) {
    m_fetcher.consult(access, lookup == Lookup::insistent, [&](TeamStore& team) {
      shared = team.records(key, trust);
      m_withdrawals.apply(access, key, team);
      return !shared.empty();
    });
  }
  std::vector<ListedRecord> listed;
  const auto entry_for = [&](const Record& record) -> ListedRecord& {
    const auto same = std::ranges::find_if(listed, [&](const ListedRecord& each) {
      return each.record.artifact == record.artifact && each.record.id() == record.id();
    });
    return same == listed.end() ? listed.emplace_back(ListedRecord{record}) : *same;
  };
  const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
  for (const Row& row : trusted_rows(access, trust, of_key)) {
    entry_for(*row.record).is_local = true;
  }
  std::ranges::for_each(shared, [&](auto& each) { entry_for(*each.record).is_in_team = true; });
  return listed;
}

std::set<Digest> Cache::keys_of_team_wheels(const Access& access, const std::string& package) {
  std::set<Digest> keys;
  if (!access.remote.empty()) {
    m_fetcher.consult(access, false, [&](TeamStore& team) {
      for (const std::string& item : team.read_list(wheels_list(package))) {
        keys.insert(Digest::from_hex(item).value_or(Digest()));
      }
      return !keys.empty();
    });
  }
  return keys;
}

std::vector<Record> Cache::records_of_op(const Access& access, const std::string& op) {
  Trust trust(access);
  const auto of_op = [&](Store& store) { return store.latest_rows_of_op(op); };
  return transformed(trusted_rows(access, trust, of_op), [](auto& row) { return *row.record; });
}

std::string Cache::team_failure(const Access& access) {
  return access.remote.empty() ? "" : m_fetcher.latest_failure(access).text;
}

std::vector<Cache::StoredRow> Cache::trusted_rows(
    const Access& access, Trust& trust, const std::function<std::vector<Row>(Store&)>& select) {
  std::vector<StoredRow> rows;
  for (const std::shared_ptr<Store>& store : stores(access)) {
    warn_on_fault(access, [&] {
      for (Row& row : select(*store)) {
        if (trust.accepts_stored(row.signature) && !m_withdrawals.hides(*store, row.id)) {
          rows.push_back({std::move(row), store});
        }
      }
    });
  }
  return rows;
}

}  // namespace opkiln::cache
