#include "cache/cache.hpp"

#include <system_error>

#include "cache/choose.hpp"
#include "cache/compression.hpp"
#include "cache/file.hpp"
#include "cache/limits.hpp"
#include "cache/local/store.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_max_open_base_stores = 8;

struct StoredCandidate : Row {
  std::shared_ptr<Store> store;
};

}  // namespace

struct Cache::State {
  Report log;
  std::shared_ptr<Store> local;

  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Store>> base_stores;
  std::string last_logged;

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
    if (access.base_cache.empty()) {
      return {local};
    }
    const std::lock_guard lock(mutex);
    if (base_stores.size() > k_max_open_base_stores) {
      base_stores.clear();
    }
    std::shared_ptr<Store>& base = base_stores[access.base_cache];
    if (!base) {
      base = std::make_shared<Store>(access.base_cache, StoreMode::read_only, log);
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

  std::optional<Entry> find_stored(const Access& access, Trust& trust, const Digest& key,
                                   const Rank& rank) {
    const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
    for (const StoredCandidate& row : in_rank_order(trusted_rows(access, trust, of_key), rank)) {
      std::optional<std::string> artifact;
      survive(access, [&] { artifact = row.store->artifact(row); });
      if (!artifact) {
        continue;
      }
      count_hit(Counter::local_hits, *row.record);
      if (row.store == local) {
        local->note_use(row.id, access.prewarm);
      }
      return Entry{row.record, std::move(*artifact)};
    }
    return std::nullopt;
  }
};

Cache::Cache(const std::string& directory, std::function<void(const std::string&)> log)
    : m_state(std::make_unique<State>()) {
  m_state->log = log ? std::move(log) : [](const std::string&) {};
  m_state->local = std::make_shared<Store>(directory, StoreMode::writable, m_state->log);
}

Cache::~Cache() { flush(); }

std::optional<Entry> Cache::find(const Access& access, const Digest& key, const Rank& rank,
                                 Lookup) {
  Trust trust(access);
  return m_state->find_stored(access, trust, key, rank);
}

void Cache::add(const Access& access, const Record& record, const std::string& artifact) {
  Store& local = *m_state->local;
  local.count(Counter::compiles);
  local.count(Counter::compile_ms, static_cast<std::int64_t>(record.compile_ms));
  m_state->survive(access, [&] {
    if (artifact.size() > k_max_artifact_size) {
      fail("{} is not cached, since its {} bytes exceed the limit of {}", record.op,
           artifact.size(), k_max_artifact_size);
    }
    local.insert(NewRow(record, compress(artifact), {}, access.prewarm), access.max_size);
  });
}

void Cache::count_compile() { m_state->local->count(Counter::compiles); }

std::vector<Record> Cache::records_of_key(const Access& access, const Digest& key, Lookup) {
  Trust trust(access);
  std::vector<Record> records;
  const auto of_key = [&](Store& store) { return store.rows_of_key(key); };
  for (const StoredCandidate& row : m_state->trusted_rows(access, trust, of_key)) {
    records.push_back(*row.record);
  }
  return records;
}

std::vector<Record> Cache::records_of_op(const Access& access, const std::string& op) {
  Trust trust(access);
  std::vector<Record> records;
  const auto of_op = [&](Store& store) { return store.rows_of_op(op); };
  for (const StoredCandidate& row : m_state->trusted_rows(access, trust, of_op)) {
    records.push_back(*row.record);
  }
  return records;
}

std::shared_ptr<void> Cache::try_lock_build(const Digest& identity) {
  try {
    return m_state->local->database().try_lock(identity);
  } catch (const std::runtime_error&) {
    // No other process could hand us its result through a store that cannot be written.
    return std::make_shared<bool>();
  }
}

std::vector<std::string> Cache::finish_uploads(const Access&) {
  flush();
  return {};
}

bool Cache::is_uploading() const { return false; }

void Cache::flush() {
  try {
    m_state->local->flush();
  } catch (const Error& error) {
    m_state->log_once(error.what());
  }
}

}  // namespace opkiln::cache
