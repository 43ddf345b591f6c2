#include "cache/cache.hpp"

#include <array>
#include <atomic>
#include <condition_variable>
#include <utility>

#include "cache/compression.hpp"
#include "cache/local/store.hpp"
#include "cache/local/unpacked.hpp"
#include "cache/team/fetcher.hpp"
#include "cache/team/uploader.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_upload_grace{30};

// Hands each piece of an artifact to a sink, and says whether they were sound.
using ReadArtifact = std::function<bool(const Sink&)>;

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
  std::atomic<std::int64_t> uploads_queued = 0;

  std::mutex mutex;
  std::string last_logged;
  std::set<std::string> fetching;
  std::condition_variable fetch_ended;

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

  bool write_file(const Access& access, Entry& entry, const ReadArtifact& read) {
    if (entry.record->artifact_size > access.max_size / 2) {
      return true;
    }
    UnpackedFile file(local->database().directory(), *entry.record);
    if (file.is_writable() && !read([&](std::string_view piece) { file.add(piece); })) {
      return false;
    }
    entry.file = file.finish();
    trim_due_to = access.max_size / 2;
    return true;
  }

  // Gives the entry its artifact in that form, unless it is unsound.
  bool deliver(const Access& access, Entry& entry, Form form, const ReadArtifact& read) {
    if (form == Form::none) {
      return read({});
    }
    if (form == Form::file && !write_file(access, entry, read)) {
      return false;
    }
    entry.artifact.reserve(entry.file.empty() ? entry.record->artifact_size : 0);
    return !entry.file.empty() || read([&](std::string_view piece) { entry.artifact += piece; });
  }

  std::optional<Entry> read(const Access& access, const StoredCandidate& row, Form form) {
    std::unique_lock lock(unpacking[row.record->artifact.bytes[0] % unpacking.size()],
                          std::defer_lock);
    Entry entry{.record = row.record, .is_foreign = !row.signature.signer.empty()};
    if (form == Form::unread) {
      return entry;
    }
    if (form == Form::file) {
      lock.lock();
      entry.file = find_unpacked(local->database().directory(), *row.record);
    }
    const auto from_store = [&](const Sink& sink) {
      bool is_sound = false;
      survive(access, [&] { is_sound = row.store->pour_artifact(row, sink); });
      return is_sound;
    };
    return !entry.file.empty() || deliver(access, entry, form, from_store)
               ? std::optional(std::move(entry))
               : std::nullopt;
  }

  bool drop_if_withdrawn(const Access& access, Trust& trust, const StoredCandidate& row) {
    bool is_withdrawn = false;
    if (access.heeds_withdrawals && !access.remote.empty() && !row.signature.signer.empty()) {
      fetcher.consult(access, false, [&](TeamStore& team) {
        is_withdrawn = team.has_withdrawn(*row.record, trust);
        return true;
      });
    }
    if (is_withdrawn && row.store == local) {
      survive(access, [&] { local->remove(row); });
    }
    return is_withdrawn;
  }

  std::optional<Entry> find_stored(const Access& access, Trust& trust, const Digest& key,
                                   const Rank& rank, Form form) {
    const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
    for (const StoredCandidate& row : in_rank_order(trusted_rows(access, trust, of_key), rank)) {
      std::optional<Entry> entry =
          drop_if_withdrawn(access, trust, row) ? std::nullopt : read(access, row, form);
      if (!entry) {
        continue;
      }
      count_hit(Counter::local_hits, *row.record);
      if (row.store == local) {
        local->note_use(row.id, access.prewarm);
        if ((access.prewarm || access.offers_earlier) && row.signature.signer.empty()) {
          publish_earlier_build(access, *row.record);
        }
      }
      return entry;
    }
    return std::nullopt;
  }

  std::optional<Entry> find_in_team(const Access& access, Trust& trust, const Digest& key,
                                    const Rank& rank, Lookup lookup, Form form) {
    std::optional<Entry> found;
    const auto receive = [&](const TeamRecord& shared, const Spool& compressed) {
      const Record& record = *shared.record;
      Entry entry{.record = shared.record, .is_foreign = true, .is_fetched = true};
      deliver(access, entry, form, [&](const Sink& plain) {
        decompress_checked([&](const Sink& sink) { compressed.pour_into(sink); },
                           record.artifact_size, record.artifact, plain);
        return true;
      });
      count_hit(Counter::remote_hits, record);
      survive(access, [&] {
        local->insert(NewRow(record, compressed, shared.signature, access.prewarm),
                      access.max_size);
      });
      found = std::move(entry);
    };
    fetcher.consult(access, lookup == Lookup::insistent,
                    [&](TeamStore& team) { return team.fetch(key, trust, rank, receive); });
    return found;
  }

  // So that a node's ranks download an artifact once. Says whether another went first.
  std::shared_ptr<void> await_turn_to_fetch(const std::string& name, bool& has_waited) {
    std::unique_lock lock(mutex);
    has_waited = fetching.contains(name);
    fetch_ended.wait(lock, [&] { return fetching.insert(name).second; });
    return {nullptr, [this, name](void*) {
              const std::lock_guard leaving(mutex);
              fetching.erase(name);
              fetch_ended.notify_all();
            }};
  }

  // The uploader finds out whether the team store lacks it.
  void publish_earlier_build(const Access& access, const Record& record) {
    if (!is_published(access, record)) {
      return;
    }
    const bool is_queued = survive(access, [&] {
      const std::string remote = Remote::of(access).queue;
      local->write([&](Connection& connection) {
        tables::queue_upload(connection, remote, Upload::of(record));
      });
    });
    start_upload(access, record, is_queued);
  }

  void start_upload(const Access& access, const Record& record, bool is_queued) {
    if (is_queued) {
      ++uploads_queued;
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
  bool has_waited = false;
  const auto build_lock = m_state->await_turn_to_fetch(
      fmt::format("{} {} {}", key.hex(), static_cast<int>(lookup), access.remote), has_waited);
  entry = has_waited ? m_state->find_stored(access, trust, key, rank, form) : std::nullopt;
  return entry ? std::move(entry) : m_state->find_in_team(access, trust, key, rank, lookup, form);
}

void Cache::unpack(const Access& access, Entry& entry) {
  m_state->write_file(access, entry, [&](const Sink& sink) {
    sink(entry.artifact);
    return true;
  });
  if (!entry.file.empty()) {
    std::string().swap(entry.artifact);
  }
}

void Cache::expect_plain_files(const Access& access) { m_state->trim_due_to = access.max_size / 2; }

void Cache::add(const Access& access, const Record& record, const std::string& artifact) {
  Store& local = *m_state->local;
  local.count(Counter::compiles);
  local.count(Counter::compile_ms, static_cast<std::int64_t>(record.compile_ms));
  const bool is_stored = m_state->survive(access, [&] {
    local.insert(NewRow(record, compress(artifact), {}, access.prewarm), access.max_size,
                 is_published(access, record) ? Remote::of(access).queue : "");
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
  if (lookup != Lookup::local && !access.remote.empty()) {
    m_state->fetcher.consult(access, lookup == Lookup::insistent, [&](TeamStore& team) {
      const std::vector<TeamRecord> found = team.records(key, trust);
      for (const TeamRecord& shared : found) {
        if (std::ranges::find(records, *shared.record) == records.end()) {
          records.push_back(*shared.record);
        }
      }
      return !found.empty();
    });
  }
  return records;
}

std::vector<Record> Cache::records_of_op(const Access& access, const std::string& op) {
  Trust trust(access);
  const auto of_op = [&](Store& store) { return store.latest_rows_of_op(op); };
  return records_in(m_state->trusted_rows(access, trust, of_op));
}

std::string Cache::team_trouble(const Access& access) {
  return access.remote.empty() ? "" : m_state->fetcher.trouble(access);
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

std::int64_t Cache::uploads_queued() const { return m_state->uploads_queued; }

std::set<Digest> Cache::published() const { return m_state->uploader->published(); }

std::string Cache::await_uploads(const Access& access) try {
  const bool is_down = !access.remote.empty() && m_state->fetcher.is_down(access);
  return m_state->uploader->await(is_down ? std::chrono::seconds(0) : k_upload_grace);
} catch (const Error& error) {
  return error.what();
}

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
