#include "cache/cache.hpp"

#include <array>
#include <atomic>
#include <utility>

#include "cache/compression.hpp"
#include "cache/local/store.hpp"
#include "cache/local/unpacked.hpp"
#include "cache/team/fetcher.hpp"
#include "cache/team/uploader.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

bool is_published(const Access& access, const Record& record) {
  return publishes(access) && record.is_shareable();
}

struct StoredCandidate : Row {
  std::shared_ptr<Store> store;
};

std::vector<Record> records_in(const std::vector<StoredCandidate>& rows) {
  std::vector<Record> records;
  for (const Row& row : rows) {
    records.push_back(*row.record);
  }
  return records;
}

}  // namespace

struct Cache::State {
  Report log;
  std::shared_ptr<Store> local;
  Fetcher fetcher{*local, log};
  std::optional<Uploader> uploader{std::in_place, *local, log};

  BoundedCache<std::string, std::shared_ptr<Store>> base_stores{8};
  std::array<std::mutex, 64> unpacking;        // By digest, so that many ranks read it once.
  std::atomic<std::uint64_t> trim_due_to = 0;  // The limit for plain files, if there are new ones.

  std::mutex mutex;
  std::string last_logged;

  State(const std::string& directory, Report to_log)
      : log(std::move(to_log)),
        local(std::make_shared<Store>(directory, StoreMode::writable, log)) {}

  // A store that cannot be written fails again at every flush.
  void log_once(const std::string& message) {
    std::unique_lock lock(mutex);
    if (std::exchange(last_logged, message) != message) {
      lock.unlock();
      log(message);
    }
  }

  // Runs `work`, for which a fault of a store on this machine is only a warning.
  bool survive(const Access& access, const std::function<void()>& work) {
    try {
      work();
      return true;
    } catch (const Error& error) {
      local->count(Counter::store_errors);
      log_once(error.what());
      warn(access, error.what());
      return false;
    }
  }

  std::vector<std::shared_ptr<Store>> stores(const Access& access) {
    if (access.base_cache.empty() || access.base_cache == local->database().directory()) {
      return {local};
    }
    auto base = base_stores.find(access.base_cache).value_or(nullptr);
    if (!base) {
      base = std::make_shared<Store>(access.base_cache, StoreMode::read_only, log);
      base_stores.put(access.base_cache, base);
    }
    return {local, base};
  }

  template <class Select>
  std::vector<StoredCandidate> trusted_rows(const Access& access, Trust& trust, Select select) {
    std::vector<StoredCandidate> candidates;
    for (const std::shared_ptr<Store>& store : stores(access)) {
      survive(access, [&] {
        for (Row& row : select(*store)) {
          if (trust.accepts_stored(row.signature)) {
            candidates.push_back({std::move(row), store});
          }
        }
      });
    }
    return candidates;
  }

  void count_hit(Counter kind, const Record& record) const {
    local->count(kind);
    local->count(Counter::saved_ms, static_cast<std::int64_t>(record.compile_ms));
  }

  void unpack(const Access& access, Entry& entry) {
    if (entry.file.empty() && entry.artifact.size() <= access.max_size / 2) {
      entry.file = unpack_artifact(local->database().directory(), *entry.record, entry.artifact);
      trim_due_to = access.max_size / 2;
    }
    if (!entry.file.empty()) {
      std::string().swap(entry.artifact);
    }
  }

  std::optional<Entry> read(const Access& access, const StoredCandidate& row, Form form) {
    std::unique_lock lock(unpacking[row.record->artifact.bytes[0] % unpacking.size()],
                          std::defer_lock);
    Entry entry{row.record};
    if (form == Form::file) {
      lock.lock();
      entry.file = find_unpacked(local->database().directory(), *row.record);
    }
    if (entry.file.empty()) {
      std::optional<std::string> artifact;
      survive(access, [&] { artifact = row.store->artifact(row); });
      if (!artifact) {
        return std::nullopt;
      }
      entry.artifact = std::move(*artifact);
    }
    if (form == Form::file) {
      unpack(access, entry);
    }
    return entry;
  }

  std::optional<Entry> find_stored(const Access& access, Trust& trust, const Digest& key,
                                   const Rank& rank, Form form) {
    const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
    for (const StoredCandidate& row : in_rank_order(trusted_rows(access, trust, of_key), rank)) {
      std::optional<Entry> entry = read(access, row, form);
      if (!entry) {
        continue;
      }
      count_hit(Counter::local_hits, *row.record);
      if (row.store == local) {
        local->note_use(row.id, access.prewarm);
        if (access.prewarm && row.signature.signer.empty()) {
          publish_earlier_build(access, *row.record);
        }
      }
      return entry;
    }
    return std::nullopt;
  }

  std::optional<Entry> find_in_team(const Access& access, Trust& trust, const Digest& key,
                                    const Rank& rank) {
    std::optional<TeamEntry> entry = fetcher.find(access, trust, key, rank);
    if (!entry) {
      return std::nullopt;
    }
    count_hit(Counter::remote_hits, *entry->record);
    survive(access, [&] {
      local->insert(
          NewRow(*entry->record, std::move(entry->compressed), entry->signature, access.prewarm),
          access.max_size);
    });
    return Entry{entry->record, std::move(entry->artifact)};
  }

  // The uploader finds out whether the team store lacks it.
  void publish_earlier_build(const Access& access, const Record& record) {
    if (!is_published(access, record)) {
      return;
    }
    const bool is_queued = survive(access, [&] {
      const std::string remote = Remote::of(access).root;
      local->write([&](Connection& connection) {
        tables::queue_upload(connection, remote, Upload::of(record));
      });
    });
    start_upload(access, record, is_queued);
  }

  void start_upload(const Access& access, const Record& record, bool is_queued) {
    if (is_queued) {
      uploader->start(access);
    } else {
      uploader->note_lost(access, Upload::of(record));
    }
  }
};

Cache::Cache(const std::string& directory, Report log)
    : m_state(
          std::make_unique<State>(directory, log ? std::move(log) : [](const std::string&) {})) {}

Cache::~Cache() {
  m_state->uploader.reset();
  flush();
}

std::optional<Entry> Cache::find(const Access& access, const Digest& key, const Rank& rank,
                                 Lookup lookup, Form form) {
  if (publishes(access)) {
    m_state->uploader->resume(access);
  }
  Trust trust(access);
  std::optional<Entry> entry = m_state->find_stored(access, trust, key, rank, form);
  if (entry || lookup == Lookup::local || access.remote.empty()) {
    return entry;
  }
  entry = m_state->find_in_team(access, trust, key, rank);
  if (entry && form == Form::file) {
    unpack(access, *entry);
  }
  return entry;
}

void Cache::unpack(const Access& access, Entry& entry) { m_state->unpack(access, entry); }

void Cache::add(const Access& access, const Record& record, const std::string& artifact) {
  Store& local = *m_state->local;
  local.count(Counter::compiles);
  local.count(Counter::compile_ms, static_cast<std::int64_t>(record.compile_ms));
  const bool is_stored = m_state->survive(access, [&] {
    local.insert(NewRow(record, compress(artifact), {}, access.prewarm), access.max_size,
                 is_published(access, record) ? Remote::of(access).root : "");
  });
  if (is_published(access, record)) {
    m_state->start_upload(access, record, is_stored);
  }
}

void Cache::count_compile() { m_state->local->count(Counter::compiles); }

std::vector<Record> Cache::records_of_key(const Access& access, const Digest& key, Lookup lookup) {
  Trust trust(access);
  const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
  std::vector<Record> records = records_in(m_state->trusted_rows(access, trust, of_key));
  if (lookup == Lookup::everywhere && !access.remote.empty()) {
    for (const TeamRecord& shared : m_state->fetcher.records(access, trust, key)) {
      if (std::ranges::find(records, *shared.record) == records.end()) {
        records.push_back(*shared.record);
      }
    }
  }
  return records;
}

std::vector<Record> Cache::records_of_op(const Access& access, const std::string& op) {
  Trust trust(access);
  const auto of_op = [&](Store& store) { return store.latest_rows_of_op(op); };
  return records_in(m_state->trusted_rows(access, trust, of_op));
}

std::shared_ptr<void> Cache::try_lock_build(const Digest& identity) {
  try {
    return m_state->local->database().try_lock(identity);
  } catch (const std::runtime_error&) {
    // No other process could hand us its result through a store that cannot be written.
    return std::make_shared<bool>();
  }
}

std::vector<std::string> Cache::finish_uploads(const Access& access) {
  std::vector<std::string> failures;
  if (publishes(access)) {
    failures = m_state->uploader->finish(access);
  }
  flush();
  return failures;
}

bool Cache::is_uploading() const { return m_state->uploader->is_busy(); }

void Cache::flush() {
  if (const std::uint64_t limit = m_state->trim_due_to.exchange(0)) {
    trim_plain_files(m_state->local->database().directory(), limit);
  }
  try {
    m_state->local->flush();
  } catch (const Error& error) {
    m_state->log_once(error.what());
  }
}

}  // namespace opkiln::cache
