#include "cache/local/store.hpp"

#include <utility>

#include "cache/encoding.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_decoded_overhead = 2048;

}  // namespace

Store::Store(const std::string& directory, StoreMode mode, Report on_damage)
    : m_mode(mode),
      m_on_damage(std::move(on_damage)),
      m_database(directory, mode, [this](const std::string& message) { report_damage(message); }) {}

std::vector<Row> Store::rows_of_key(const Digest& key) {
  return rows_with_records(
      [&](Connection& connection) { return tables::rows_of_key(connection, key); });
}

std::vector<Row> Store::latest_rows_of_op(const std::string& op) {
  return rows_with_records(
      [&](Connection& connection) { return tables::latest_rows_of_op(connection, op); });
}

void Store::for_each_row(const std::function<void(const Row&)>& visit) {
  std::vector<Row> rows;
  read([&](Connection& connection) { rows = tables::all_rows(connection); });
  for (const Row& listed : rows) {
    for (const Row& row : rows_with_records([&](Connection&) { return std::vector{listed}; })) {
      visit(row);
    }
  }
}

bool Store::pour_artifact(const Row& row, const Sink& plain, const Sink& compressed) {
  bool is_sound = false;
  try {
    read([&](Connection& connection) {
      is_sound = tables::read_artifact(connection, row, plain, compressed);
    });
  } catch (const BadData& damage) {
    drop(row.id, damage.what());
  }
  return is_sound;
}

void Store::insert(NewRow added, std::uint64_t max_size, const std::string& remote) {
  if (const std::size_t size = added.body.size() + added.artifact.size();
      max_size != 0 && size > max_size) {
    fail("{} is not cached, since its {} bytes exceed OPKILN_MAX_SIZE. Raise that.",
         added.row.record->op, size);
  }
  explain_faults([&] { added.stage(m_database.directory()); });
  write([&](Connection& connection) {
    const RowId id = tables::insert(connection, added);
    if (!remote.empty()) {
      tables::queue_upload(connection, remote, Upload::of(*added.row.record));
    }
    if (max_size != 0) {
      tables::evict(connection, max_size, id.body);
    }
  });
}

void Store::remove(const Row& row) {
  write([&](Connection& connection) {
    tables::remove(connection, row.id);
    if (row.signature.signer.empty()) {
      tables::cancel_uploads(connection, Upload::of(*row.record));
    }
  });
}

void Store::count(Counter counter, std::int64_t amount) {
  const std::lock_guard lock(m_mutex);
  m_notes.counters[counter] += amount;
}

void Store::count_jit(const std::string& jit, const JitCounters& amounts) {
  const std::lock_guard lock(m_mutex);
  m_notes.counters.add({.of_jits = {{jit, amounts}}});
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
  explain_faults([&] { m_database.checkpoint(); });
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
    } else if (pour_artifact(row, {})) {
      ++sound;
    }
  });
  return sound;
}

std::int64_t Store::collect_garbage(std::uint64_t max_size) {
  std::int64_t evicted = 0;
  write([&](Connection& connection) { evicted = tables::evict(connection, max_size); });
  flush();
  m_database.delete_set_aside();
  return evicted;
}

void Store::read(const Database::Work& work) {
  explain_faults([&] { m_database.read(work); });
}

void Store::write(const Database::Work& work) {
  std::optional<Notes> notes;
  try {
    explain_faults([&] {
      m_database.write([&](Connection& connection) {
        if (!notes) {
          const std::lock_guard lock(m_mutex);
          notes = std::exchange(m_notes, {});
        }
        tables::count(connection, notes->counters);
        for (const auto& [id, use] : notes->uses) {
          tables::note_use(connection, id, use);
        }
        work(connection);
        tables::remove_unused_files(connection);
      });
    });
  } catch (...) {
    if (notes) {
      const std::lock_guard lock(m_mutex);
      m_notes.counters.add(notes->counters);
      m_notes.uses.merge(notes->uses);
    }
    throw;
  }
}

void Store::explain_faults(const std::function<void()>& work) {
  try {
    work();
  } catch (const BadData&) {
    throw;
  } catch (const std::runtime_error& cause) {
    fail("cannot use the cache in {}: {}. Fix that, or set {} to another folder.",
         m_database.directory(), cause.what(),
         m_mode == StoreMode::writable ? "OPKILN_CACHE_DIR" : "OPKILN_BASE_CACHE");
  }
}

std::vector<Row> Store::rows_with_records(
    const std::function<std::vector<Row>(Connection&)>& select) {
  std::vector<Row> rows;
  std::map<RowId, std::string> damage;
  read([&](Connection& connection) {
    connection.run("BEGIN");  // Takes SQLite's locks once, and not for each record.
    for (Row& row : select(connection)) {
      try {
        row.record = load_record(connection, row.id);
        if (row.record) {
          rows.push_back(std::move(row));
        }
      } catch (const NewerFormat&) {
        // It stays for the opkiln that wrote it.
      } catch (const BadData& fault) {
        damage[row.id] = fault.what();
      }
    }
    connection.run("COMMIT");
  });
  for (const auto& [id, cause] : damage) {
    drop(id, cause);
  }
  return rows;
}

// Null if the row is gone. Throws BadData.
std::shared_ptr<const Record> Store::load_record(Connection& connection, const RowId& id) {
  if (const auto known = m_decoded.find(id)) {
    return *known;
  }
  const std::optional<std::string> body = tables::read_record(connection, id);
  if (!body) {
    return nullptr;
  }
  const auto record = std::make_shared<Record>(decode_record(*body));
  if (record->key != id.key) {
    fail<BadData>("it belongs to another key");
  }
  m_decoded.put(id, record, body->size() + k_decoded_overhead);
  return record;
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
