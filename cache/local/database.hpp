// The SQLite file of a store, which may be shared, deleted or damaged at any moment.
//
// Readers have connections of their own, and in WAL mode never wait for the writer. Writes and
// checkpoints take one lock across processes: before 3.51.3, SQLite can corrupt a database when a
// checkpoint and a write overlap. Every use first checks that the path still names the open file.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.hpp"
#include "cache/local/sqlite.hpp"

namespace opkiln::cache {

enum class StoreMode { writable, read_only };

class Database {
 public:
  using Work = std::function<void(Connection&)>;

  // Touches no file. `on_set_aside` is told when a damaged database has been moved away.
  Database(std::string directory, StoreMode mode, Report on_set_aside);
  ~Database();

  // Does not call `work` if there is no database yet. Damage cuts it short, and sets a writable
  // database aside.
  void read(const Work& work);

  // One transaction, in a database that is created if need be. After damage it runs once more.
  void write(const Work& work);

  // Moves what this object wrote from the write-ahead log to the main file.
  void checkpoint();

  void delete_set_aside() const;

  // Null if another holds the lock of that name.
  std::shared_ptr<File> try_lock(const Digest& name);

  const std::string& directory() const { return m_directory; }

 private:
  struct Stamp;
  struct Handle;

  std::string set_aside_path() const { return m_path + ".damaged"; }
  Stamp stamp() const;
  void check_permissions() const;
  std::unique_ptr<Handle> open_writable(const Stamp& file) const;
  std::unique_ptr<Handle> open_frozen(const Stamp& file) const;
  std::unique_ptr<Handle> take_reader(const Stamp& file);
  void close_idle_readers();
  std::unique_ptr<File> lock_writes() const;
  void create() const;
  void transact(const Work& work);
  void set_aside(const Stamp& file, const std::string& cause) const;

  std::string m_directory;
  std::string m_path;
  StoreMode m_mode;
  Report m_on_set_aside;

  std::mutex m_readers_mutex;
  std::vector<std::unique_ptr<Handle>> m_idle_readers;

  std::mutex m_writer_mutex;
  std::unique_ptr<Handle> m_writer;
  bool m_needs_checkpoint = false;
};

}  // namespace opkiln::cache
