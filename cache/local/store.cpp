#include "cache/local/store.hpp"

#include <unistd.h>

#include <utility>

#include "cache/limits.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_max_decoded_size = 8 << 20;
constexpr std::size_t k_decoded_overhead = 2048;

}  // namespace

Store::Store(const std::string& directory, StoreMode mode, Report on_damage)
    : m_mode(mode),
      m_on_damage(std::move(on_damage)),
      m_database(directory, mode, [this](const std::string& message) { report_damage(message); }) {}

std::vector<Row> Store::rows_of_key(const Digest& key) {
  std::vector<Row> rows;
  read([&](Connection& connection) { rows = tables::rows_of_key(connection, key); });
  return with_records(std::move(rows));
}

std::vector<Row> Store::rows_of_op(const std::string& op) {
  std::vector<Row> rows;
  read([&](Connection& connection) { rows = tables::rows_of_op(connection, op); });
  return with_records(std::move(rows));
}

void Store::for_each_row(const std::function<void(const Row&)>& visit) {
  std::vector<Row> rows;
  read([&](Connection& connection) { rows = tables::all_rows(connection); });
  for (Row row : rows) {
    row.record = load_record(row.id);
    if (row.record) {
      visit(row);
    }
  }
}

std::optional<std::string> Store::artifact(const Row& row) {
  return read_blob(row.id, row.record->artifact, row.record->artifact_size);
}

void Store::insert(const NewRow& added, std::uint64_t max_size, const std::string& remote) {
  if (const std::size_t size = added.body.size() + added.artifact.size();
      max_size != 0 && size > max_size) {
    fail<StoreError>("{} is not cached, since its {} bytes exceed OPKILN_MAX_SIZE. Raise that.",
                     added.row.record->op, size);
  }
  write([&](Connection& connection) {
    tables::insert(connection, added);
    if (!remote.empty()) {
      tables::queue_upload(connection, remote, Upload::of(*added.row.record));
    }
    if (max_size != 0) {
      tables::evict(connection, max_size, added.row.id.body);
    }
  });
}

void Store::count(Counter counter, std::int64_t amount) {
  const std::lock_guard lock(m_mutex);
  m_notes.counters[counter] += amount;
}

void Store::note_use(const RowId& id, bool prewarmed) {
  const std::lock_guard lock(m_mutex);
  Use& use = m_notes.uses[id];
  use = Use::now(prewarmed || use.prewarmed);
}

void Store::flush() {
  std::unique_lock lock(m_mutex);
  const bool has_notes = m_notes.counters != Counters{} || !m_notes.uses.empty();
  lock.unlock();
  if (has_notes) {
    write([](Connection&) {});
  }
  explain_faults("write", [&] { m_database.checkpoint(); });
}

Usage Store::usage() {
  Usage usage;
  read([&](Connection& connection) { usage = tables::usage(connection); });
  return usage;
}

std::int64_t Store::verify() {
  read([](Connection& connection) {
    if (const std::string fault = tables::integrity_fault(connection); !fault.empty()) {
      throw DamagedDatabase(fault);
    }
  });
  std::int64_t sound = 0;
  for_each_row([&](const Row& row) {
    if (!row.signature.signer.empty() && !row.signature.covers(row.id.body)) {
      drop(row.id, "its signature is wrong");
    } else if (artifact(row)) {
      ++sound;
    }
  });
  return sound;
}

std::int64_t Store::collect_garbage(std::uint64_t max_size) {
  std::int64_t evicted = 0;
  write([&](Connection& connection) { evicted = tables::evict(connection, max_size); });
  flush();
  unlink((m_database.directory() + "/store.db.damaged").c_str());
  return evicted;
}

void Store::read(const Database::Work& work) {
  explain_faults("read", [&] { m_database.read(work); });
}

void Store::write(const Database::Work& work) {
  std::optional<Notes> notes;
  try {
    explain_faults("write", [&] {
      m_database.write([&](Connection& connection) {
        if (!notes) {
          const std::lock_guard lock(m_mutex);
          notes = std::exchange(m_notes, {});
        }
        for (std::size_t index = 0; index < k_counters.size(); ++index) {
          tables::count(connection, static_cast<Counter>(index), notes->counters.values[index]);
        }
        for (const auto& [id, use] : notes->uses) {
          tables::note_use(connection, id, use);
        }
        work(connection);
      });
    });
  } catch (...) {
    for (std::size_t index = 0; notes && index < k_counters.size(); ++index) {
      count(static_cast<Counter>(index), notes->counters.values[index]);
    }
    throw;
  }
}

void Store::explain_faults(const char* action, const std::function<void()>& work) {
  const auto explain = [&](const std::exception& cause) {
    fail<StoreError>("cannot {} the store in {}: {}. Mend that, or set {} to another folder.",
                     action, m_database.directory(), cause.what(),
                     m_mode == StoreMode::writable ? "OPKILN_CACHE_DIR" : "OPKILN_BASE_CACHE");
  };
  try {
    work();
  } catch (const BadData&) {
    throw;
  } catch (const DamagedDatabase& error) {
    // A read of our own store has set it aside by now, and finds nothing.
    if (m_mode == StoreMode::read_only || std::string_view(action) != "read") {
      explain(error);
    }
  } catch (const std::runtime_error& error) {
    explain(error);
  }
}

std::vector<Row> Store::with_records(std::vector<Row> rows) {
  for (Row& row : rows) {
    row.record = load_record(row.id);
  }
  std::erase_if(rows, [](const Row& row) { return !row.record; });
  return rows;
}

std::shared_ptr<const Record> Store::load_record(const RowId& id) {
  {
    const std::lock_guard lock(m_mutex);
    const auto found = m_decoded.find(id.body);
    if (found != m_decoded.end() && found->second->key == id.key) {
      return found->second;
    }
  }
  const std::optional<std::string> body = read_blob(id, id.body, k_max_record_size);
  if (!body) {
    return nullptr;
  }
  std::shared_ptr<const Record> record;
  try {
    record = std::make_shared<Record>(decode_record(*body));
    if (record->key != id.key) {
      fail<BadData>("it belongs to another key");
    }
  } catch (const BadData& damage) {
    drop(id, damage.what());
    return nullptr;
  }
  const std::lock_guard lock(m_mutex);
  if (m_decoded_size > k_max_decoded_size) {
    m_decoded.clear();
    m_decoded_size = 0;
  }
  m_decoded_size += body->size() + k_decoded_overhead;
  return m_decoded[id.body] = record;
}

std::optional<std::string> Store::read_blob(const RowId& owner, const Digest& digest,
                                            std::size_t limit) {
  std::optional<std::string> bytes;
  try {
    read([&](Connection& connection) {
      // One snapshot tells a lost blob from a record that has just been evicted.
      connection.run("BEGIN");
      bytes = tables::read_blob(connection, digest, limit);
      if (!bytes && tables::has(connection, owner)) {
        fail<BadData>("a part of it is missing");
      }
      connection.run("COMMIT");
    });
  } catch (const BadData& damage) {
    drop(owner, damage.what());
  }
  return bytes;
}

void Store::drop(const RowId& id, const std::string& cause) {
  report_damage(fmt::format("a record of key {} in {} is damaged, and is dropped: {}",
                            id.key.hex().substr(0, 12), m_database.directory(), cause));
  if (m_mode == StoreMode::writable) {
    write([&](Connection& connection) { tables::remove(connection, id); });
  }
}

void Store::report_damage(const std::string& message) {
  count(Counter::damaged);
  m_on_damage(message);
}

}  // namespace opkiln::cache
