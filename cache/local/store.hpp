// A store on this machine. Safe to use from many threads and processes.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/bounded_cache.hpp"
#include "cache/local/database.hpp"
#include "cache/local/tables.hpp"

namespace opkiln::cache {

// Damage is dropped and reported, and then looks like absence, as does a newer opkiln's record. Any
// other fault throws an Error that names the store and a remedy.
class Store {
 public:
  Store(const std::string& directory, StoreMode mode, Report on_damage);

  // Most recently used first.
  std::vector<Row> rows_of_key(const Digest& key);
  std::vector<Row> latest_rows_of_op(const std::string& op);
  // One record at a time, since all of them may not fit in memory.
  void for_each_row(const std::function<void(const Row&)>& visit);

  // As tables::read_artifact. The sinks must not throw.
  bool pour_artifact(const Row& row, const Sink& plain, const Sink& compressed = {});

  // Evicts others to stay within `max_size`, which is no limit if 0. A `remote` queues an upload.
  void insert(NewRow added, std::uint64_t max_size, const std::string& remote = {});
  void remove(const Row& row);

  // These three only take a note, which the next write stores.
  void count(Counter counter, std::int64_t amount = 1);
  void count_jit(const std::string& jit, const JitCounters& amounts);
  void note_use(const RowId& id, bool prewarmed);
  void flush();

  Usage usage();
  // Checks the file, every digest and every signature. Returns the number of sound records.
  std::int64_t verify();
  // Evicts down to `max_size` and deletes a database that was set aside. Returns the evictions.
  std::int64_t collect_garbage(std::uint64_t max_size);

  void read(const Database::Work& work);
  void write(const Database::Work& work);
  Database& database() { return m_database; }

 private:
  struct Notes {
    Counters counters;
    std::map<RowId, Use> uses;
  };

  void explain_faults(const std::function<void()>& work);
  std::vector<Row> rows_with_records(const std::function<std::vector<Row>(Connection&)>& select);
  std::shared_ptr<const Record> load_record(Connection& connection, const RowId& id);
  void drop(const RowId& id, const std::string& cause);
  void report_damage(const std::string& message);

  StoreMode m_mode;
  Report m_on_damage;
  Database m_database;

  std::mutex m_mutex;
  Notes m_notes;
  // A record that lists thousands of headers is too dear to decode at each hit.
  BoundedCache<RowId, std::shared_ptr<const Record>> m_decoded{16 << 20};
};

}  // namespace opkiln::cache
