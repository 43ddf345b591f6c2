// Adds records, and looks after the stores. lookup.cpp finds them.
#include "cache/cache.hpp"

#include <fcntl.h>

#include "base/file_systems.hpp"
#include "cache/compression.hpp"

namespace opkiln::cache {

constexpr std::chrono::seconds k_upload_grace{30};

Cache::Cache(const std::string& directory, Report log)
    : m_log(log ? std::move(log) : [](const std::string&) {}),
      m_local(std::make_shared<Store>(directory, StoreMode::writable, m_log)) {}

Cache::~Cache() {
  m_uploader.reset();
  flush();
}

void Cache::add(const Access& access, const Record& record, const std::string& artifact) {
  count_compile();
  m_local->count(Counter::compile_ms, static_cast<std::int64_t>(record.compile_ms));
  keep(access, record, artifact);
}

void Cache::keep(const Access& access, const Record& record, const std::string& artifact) {
  insert(access, record, [&] { return compress(artifact); });
}

void Cache::add_file(const Access& access, Record record, const std::string& path) try {
  File file(path, O_RDONLY);
  record.artifact_size = file.size();
  const std::string& store = m_local->database().directory();
  const bool fits = ::access(store.c_str(), W_OK) == 0 && has_room(store, record.artifact_size);
  Spool compressed = Spool::spilling_into(fits ? store : parent_of(path));
  Hasher hasher;
  const auto pieces = [&](const Sink& sink) {
    file.pour_into([&](std::string_view piece) {
      hasher.add(piece);
      sink(piece);
    });
  };
  if (record.artifact_size <= record.max_artifact_size()) {  // Or else the store refuses it.
    compress_pieces(pieces, record.artifact_size,
                    [&](std::string_view piece) { compressed.append(piece); });
  }
  record.artifact = hasher.finish();
  insert(access, record, [&] { return compressed; });
} catch (const std::system_error& error) {
  fail("cannot read {}", error.what());
}

std::shared_ptr<void> Cache::try_lock_build(const Digest& identity) try {
  return m_local->database().try_lock(identity);
} catch (const std::runtime_error&) {
  // No other process could hand us its result through a store that cannot be written.
  return std::make_shared<bool>();
}

Words Cache::finish_uploads(const Access& access) {
  Words failures = publishes(access) ? m_uploader->finish(access) : Words{};
  flush();
  return failures;
}

std::string Cache::await_uploads(const Access& access) try {
  const bool is_down = !access.remote.empty() && m_fetcher.latest_failure(access).is_outage;
  return m_uploader->await(is_down ? std::chrono::seconds(0) : k_upload_grace);
} catch (const Error& error) {
  return error.what();
}

void Cache::flush() {
  m_deliverer.trim_if_due();
  try {
    m_local->flush();
  } catch (const Error& error) {
    log_once(error.what());
  }
}

std::vector<std::shared_ptr<Store>> Cache::stores(const Access& access) {
  if (access.base_cache.empty() || access.base_cache == m_local->database().directory()) {
    return {m_local};
  }
  auto base = m_base_stores.find(access.base_cache).value_or(nullptr);
  if (!base) {
    base = std::make_shared<Store>(access.base_cache, StoreMode::read_only, m_log);
    m_base_stores.put(access.base_cache, base);
  }
  return {m_local, base};
}

void Cache::insert(const Access& access, Record record, const std::function<Spool()>& compressed) {
  if (access.withholds) {
    record.version = 3;
    record.is_withheld = true;
  }
  write_and_upload(access, record, [&](const std::string& queue) {
    m_local->insert(NewRow(record, compressed(), {}, access.prewarm), access.max_size, queue);
  });
}

void Cache::write_and_upload(const Access& access, const Record& record, const Write& write) {
  const bool is_published = publishes(access) && record.is_shareable();
  const bool is_written =
      warn_on_fault(access, [&] { write(is_published ? Remote::of(access).queue : ""); });
  if (is_published) {
    m_uploader->submit(access, record, is_written);
  }
}

// A fault of a store on this machine is only a warning. Returns whether there was none.
bool Cache::warn_on_fault(const Access& access, const std::function<void()>& work) try {
  work();
  return true;
} catch (const Error& error) {
  m_local->count(Counter::store_errors);
  log_once(error.what());
  warn(access, error.what());
  return false;
}

// A store that cannot be written fails again at every flush.
void Cache::log_once(const std::string& message) {
  std::unique_lock lock(m_mutex);
  if (std::exchange(m_last_logged, message) != message) {
    lock.unlock();
    m_log(message);
  }
}

}  // namespace opkiln::cache
