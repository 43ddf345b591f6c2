#include "cache/cache.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <utility>

#include "base/file_systems.hpp"
#include "cache/compression.hpp"
#include "cache/local/store.hpp"
#include "cache/local/unpacked.hpp"
#include "cache/team/fetcher.hpp"
#include "cache/team/uploader.hpp"
#include "cache/team/withdrawals.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_upload_grace{30};
constexpr std::size_t k_large_artifact_size = 1 << 20;
constexpr std::size_t k_file_piece_size = 1 << 20;

// How a caller wants an artifact: in that form, or else in a new file at that path.
struct Delivery {
  Form form = Form::none;
  std::string path;

  Form form_of(const Record& record) const {
    return form != Form::file_if_large                    ? form
           : record.artifact_size > k_large_artifact_size ? Form::file
                                                          : Form::bytes;
  }
};

// Hands each piece of an artifact to a sink, and says whether they were sound.
using ReadArtifact = std::function<bool(const Sink&)>;

// The sink must not throw, or a store would take the fault for its own.
bool copy_to(const std::string& path, const ReadArtifact& read) try {
  PendingFile file(path, 0644);
  std::exception_ptr fault;
  const bool is_sound = read([&](std::string_view piece) {
    try {
      file.write(fault ? std::string_view() : piece);
    } catch (const std::system_error&) {
      fault = std::current_exception();
    }
  });
  if (fault) {
    std::rethrow_exception(fault);
  }
  if (is_sound) {
    file.replace(false);
  }
  return is_sound;
} catch (const std::system_error& error) {
  fail("cannot write {}. Set TMPDIR to a folder with room.", error.what());
}

Record as_stored(const Access& access, Record record) {
  if (access.withholds) {
    record.version = 3;
    record.is_withheld = true;
  }
  return record;
}

bool is_published(const Access& access, const Record& record) {
  return publishes(access) && record.is_shareable();
}

struct StoredCandidate : Row {
  std::shared_ptr<Store> store;
};

}  // namespace

struct Cache::State {
  Report log;
  std::shared_ptr<Store> local;
  Fetcher fetcher{*local, log};
  std::optional<Uploader> uploader{std::in_place, *local, log};

  BoundedCache<std::string, std::shared_ptr<Store>> base_stores{8};
  std::array<std::mutex, 64> unpacking;  // By digest, so that many ranks read it once.
  std::atomic<std::uint64_t> trim_due_to =
      0;  // The limit for unpacked files, if there are new ones.
  std::atomic<std::int64_t> uploads_queued = 0;

  std::mutex mutex;
  std::string last_logged;
  std::set<std::string> fetching;
  std::condition_variable fetch_ended;

  WithdrawalWatch withdrawals{[this](const Access& access) { return stores(access); }, fetcher,
                              log};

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
          if (trust.accepts_stored(row.signature) && !withdrawals.hides(*store, row.id)) {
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
  bool deliver(const Access& access, Entry& entry, const Delivery& delivery,
               const ReadArtifact& read) {
    if (!delivery.path.empty()) {
      return copy_to(delivery.path, read);
    }
    const Form form = delivery.form_of(*entry.record);
    if (form == Form::none) {
      return read({});
    }
    if (form == Form::file && !write_file(access, entry, read)) {
      return false;
    }
    entry.artifact.reserve(entry.file.empty() ? entry.record->artifact_size : 0);
    return !entry.file.empty() || read([&](std::string_view piece) { entry.artifact += piece; });
  }

  std::optional<Entry> read(const Access& access, const StoredCandidate& row,
                            const Delivery& delivery) {
    const Form form = delivery.form_of(*row.record);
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
    return !entry.file.empty() || deliver(access, entry, delivery, from_store)
               ? std::optional(std::move(entry))
               : std::nullopt;
  }

  bool drop_if_withdrawn(const Access& access, Trust& trust, const StoredCandidate& row) {
    bool is_withdrawn = false;
    if (access.heeds_withdrawals && !access.remote.empty() && !row.signature.signer.empty()) {
      fetcher.consult(access, false, [&](TeamStore& team) {
        team.records(row.id.key, trust);
        withdrawals.heed(access, row.id.key, team);
        is_withdrawn = team.withdrawn().contains(row.record->id().hex());
        return true;
      });
    }
    return is_withdrawn;
  }

  std::optional<Entry> find_stored(const Access& access, Trust& trust, const Digest& key,
                                   const Rank& rank, const Delivery& delivery) {
    const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
    for (const StoredCandidate& row : in_rank_order(trusted_rows(access, trust, of_key), rank)) {
      // It holds comments, so it cannot be published. A new build can.
      const bool is_outdated = access.prewarm && publishes(access) && row.record->version == 1 &&
                               row.signature.signer.empty();
      std::optional<Entry> entry = is_outdated || drop_if_withdrawn(access, trust, row)
                                       ? std::nullopt
                                       : read(access, row, delivery);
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
                                    const Rank& rank, Lookup lookup, const Delivery& delivery) {
    std::optional<Entry> found;
    const auto receive = [&](const TeamRecord& shared, const Spool& compressed) {
      const Record& record = *shared.record;
      Entry entry{.record = shared.record, .is_foreign = true, .is_fetched = true};
      deliver(access, entry, delivery, [&](const Sink& plain) {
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
    fetcher.consult(access, lookup == Lookup::insistent, [&](TeamStore& team) {
      if (!delivery.path.empty()) {
        team.spool_in(parent_of(delivery.path));  // The store may be full.
      }
      const bool has_found = team.fetch(key, trust, rank, receive);
      withdrawals.heed(access, key, team);
      return has_found;
    });
    return found;
  }

  std::optional<Entry> find(const Access& access, const Digest& key, const Rank& rank,
                            Lookup lookup, const Delivery& delivery) {
    withdrawals.follow(access);
    if (publishes(access)) {
      uploader->resume(access);
    }
    Trust trust(access);
    std::optional<Entry> entry = find_stored(access, trust, key, rank, delivery);
    if (entry || lookup == Lookup::local || access.remote.empty()) {
      return entry;
    }
    bool has_waited = false;
    const auto fetch_lock = lock_fetch(
        fmt::format("{} {} {}", key.hex(), static_cast<int>(lookup), access.remote), has_waited);
    entry = has_waited ? find_stored(access, trust, key, rank, delivery) : std::nullopt;
    return entry ? std::move(entry) : find_in_team(access, trust, key, rank, lookup, delivery);
  }

  void add(const Access& access, const Record& record, const std::function<Spool()>& compressed) {
    const bool is_stored = survive(access, [&] {
      local->insert(NewRow(as_stored(access, record), compressed(), {}, access.prewarm),
                    access.max_size, is_published(access, record) ? Remote::of(access).queue : "");
    });
    if (is_published(access, record)) {
      start_upload(access, record, is_stored);
    }
  }

  // So that a node's ranks download an artifact once. Says whether another went first.
  std::shared_ptr<void> lock_fetch(const std::string& name, bool& has_waited) {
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
  return m_state->find(access, key, rank, lookup, {form});
}

bool Cache::fetch_into(const Access& access, const Digest& key, const Rank& rank, Lookup lookup,
                       const std::string& path) {
  return m_state->find(access, key, rank, lookup, {.path = path}).has_value();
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
  m_state->add(access, record, [&] { return compress(artifact); });
}

void Cache::add_file(const Access& access, Record record, const std::string& path) try {
  File file(path, O_RDONLY);
  record.artifact_size = file.size();
  const std::string& store = m_state->local->database().directory();
  Hasher hasher;
  const auto pieces = [&](const Sink& sink) {
    for (std::string piece; !(piece = file.read(k_file_piece_size)).empty(); sink(piece)) {
      hasher.add(piece);
    }
  };
  Spool compressed = Spool::spilling_into(::access(store.c_str(), W_OK) == 0 &&
                                                  has_room(store, record.artifact_size)
                                              ? store
                                              : parent_of(path));
  if (record.artifact_size <= record.max_artifact_size()) {  // Or else the store refuses it.
    compress_pieces(pieces, record.artifact_size,
                    [&](std::string_view piece) { compressed.append(piece); });
  }
  record.artifact = hasher.finish();
  m_state->add(access, record, [&] { return compressed; });
} catch (const std::system_error& error) {
  fail("cannot read {}", error.what());
}

void Cache::count_compile() { m_state->local->count(Counter::compiles); }

std::vector<Record> Cache::records_of_key(const Access& access, const Digest& key, Lookup lookup) {
  std::vector<Record> records;
  for (ListedRecord& listed : list_key(access, key, lookup)) {
    records.push_back(std::move(listed.record));
  }
  return records;
}

std::vector<ListedRecord> Cache::list_key(const Access& access, const Digest& key, Lookup lookup) {
  m_state->withdrawals.follow(access);
  Trust trust(access);
  std::vector<TeamRecord> shared;
  if (lookup != Lookup::local && !access.remote.empty()) {
    m_state->fetcher.consult(access, lookup == Lookup::insistent, [&](TeamStore& team) {
      shared = team.records(key, trust);
      m_state->withdrawals.heed(access, key, team);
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
  for (const Row& row : m_state->trusted_rows(access, trust, of_key)) {
    entry_for(*row.record).is_local = true;
  }
  std::ranges::for_each(shared, [&](auto& each) { entry_for(*each.record).is_in_team = true; });
  return listed;
}

std::set<Digest> Cache::keys_of_team_wheels(const Access& access, const std::string& package) {
  std::set<Digest> keys;
  if (!access.remote.empty()) {
    m_state->fetcher.consult(access, false, [&](TeamStore& team) {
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
  std::vector<Record> records;
  for (const Row& row : m_state->trusted_rows(access, trust, of_op)) {
    records.push_back(*row.record);
  }
  return records;
}

std::string Cache::team_trouble(const Access& access) {
  return access.remote.empty() ? "" : m_state->fetcher.latest_failure(access).text;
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
  const bool is_down = !access.remote.empty() && m_state->fetcher.latest_failure(access).is_outage;
  return m_state->uploader->await(is_down ? std::chrono::seconds(0) : k_upload_grace);
} catch (const Error& error) {
  return error.what();
}

void Cache::flush() {
  if (const std::uint64_t limit = m_state->trim_due_to.exchange(0)) {
    trim_unpacked_files(m_state->local->database().directory(), limit);
  }
  try {
    m_state->local->flush();
  } catch (const Error& error) {
    m_state->log_once(error.what());
  }
}

}  // namespace opkiln::cache
