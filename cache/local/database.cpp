#include "cache/local/database.hpp"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "cache/encoding.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/schema.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_max_idle_readers = 4;
constexpr std::chrono::seconds k_write_lock_timeout{20};

void require_known_schema(Connection& connection) {
  const std::int64_t version = connection.number("PRAGMA user_version");
  if (version > k_schema_version) {
    fail("a newer opkiln wrote it (it is of version {}, and this one reads version {})", version,
         k_schema_version);
  }
  if (version != k_schema_version) {
    throw DamagedDatabase("it has no schema version");
  }
}

std::string file_uri(const std::string& path, std::string_view query) {
  std::string uri = "file:";
  for (const unsigned char letter : path) {
    uri += fmt::format("%{:02x}", letter);
  }
  return fmt::format("{}?{}", uri, query);
}

}  // namespace

struct Database::Stamp {
  dev_t device = 0;
  ino_t inode = 0;  // 0 if there is no file.
  std::int64_t modified = 0;

  bool is_same_file(const Stamp& other) const {
    return device == other.device && inode == other.inode;
  }
};

struct Database::Handle {
  Connection connection;
  Stamp file;
  bool is_frozen = false;  // SQLite assumes that the file never changes.

  bool serves(const Stamp& now) const {
    return file.is_same_file(now) && (!is_frozen || file.modified == now.modified);
  }
};

Database::Database(std::string directory, StoreMode mode, Report on_set_aside)
    : m_directory(std::move(directory)), m_mode(mode), m_on_set_aside(std::move(on_set_aside)) {
  while (m_directory.size() > 1 && m_directory.ends_with('/')) {
    m_directory.pop_back();
  }
  m_path = m_directory + "/store.db";
}

Database::~Database() = default;

void Database::read(const Work& work) {
  const Stamp file = stamp();
  if (file.inode == 0) {
    return;
  }
  try {
    std::unique_ptr<Handle> reader = take_reader(file);
    work(reader->connection);
    const std::lock_guard lock(m_readers_mutex);
    if (m_idle_readers.size() < k_max_idle_readers) {
      m_idle_readers.push_back(std::move(reader));
    }
  } catch (const DamagedDatabase& damage) {
    if (m_mode == StoreMode::read_only) {
      throw;
    }
    const std::lock_guard lock(m_writer_mutex);
    const auto other_processes = lock_writes();
    set_aside(file, damage.what());
  }
}

void Database::write(const Work& work) {
  const std::lock_guard lock(m_writer_mutex);
  const auto other_processes = lock_writes();
  try {
    transact(work);
  } catch (const DamagedDatabase& damage) {
    set_aside(stamp(), damage.what());
    transact(work);
  }
}

void Database::checkpoint() {
  const std::lock_guard lock(m_writer_mutex);
  if (!m_needs_checkpoint || !m_writer || !m_writer->serves(stamp())) {
    return;
  }
  const auto other_processes = lock_writes();
  m_writer->connection.run_script("PRAGMA synchronous = NORMAL");
  m_needs_checkpoint = !m_writer->connection.try_checkpoint();
}

void Database::delete_set_aside() const { unlink(set_aside_path().c_str()); }

std::shared_ptr<File> Database::try_lock(const Digest& name) {
  make_private_folder(m_directory);
  auto file = std::make_shared<File>(m_directory + "/locks", O_RDWR | O_CREAT);
  const std::uint64_t offset_after_write_lock = 1 + (Decoder(bytes_of(name)).number() >> 2);
  return file->try_lock(offset_after_write_lock) ? file : nullptr;
}

Database::Stamp Database::stamp() const {
  struct stat status{};
  if (stat(m_path.c_str(), &status) != 0) {
    if (errno == EACCES) {
      throw_errno(m_path);
    }
    return {};
  }
  return {status.st_dev, status.st_ino,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

void Database::check_permissions() const {
  const auto require = m_mode == StoreMode::writable ? require_private : require_not_world_writable;
  for (const std::string& path : {m_directory, m_path, m_path + "-wal", m_path + "-shm"}) {
    require(path);
  }
}

std::unique_ptr<Database::Handle> Database::open_writable(const Stamp& file) const {
  auto handle = std::make_unique<Handle>(Handle{{m_path, SQLITE_OPEN_READWRITE}, file});
  require_known_schema(handle->connection);
  handle->connection.run_script(
      "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY;"
      "PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 0");
  return handle;
}

// Writes nothing, not even SQLite's shared memory. A daemon that was killed, as at the end of an
// image build, leaves its last writes in the log, which an immutable database would ignore.
std::unique_ptr<Database::Handle> Database::open_frozen(const Stamp& file) const {
  struct stat log{};
  const bool has_log = stat((m_path + "-wal").c_str(), &log) == 0 && log.st_size > 0 &&
                       access((m_path + "-shm").c_str(), R_OK) == 0;
  const std::string uri = file_uri(m_path, has_log ? "readonly_shm=1" : "immutable=1");
  auto handle =
      std::make_unique<Handle>(Handle{{uri, SQLITE_OPEN_READONLY | SQLITE_OPEN_URI}, file, true});
  require_known_schema(handle->connection);
  return handle;
}

std::unique_ptr<Database::Handle> Database::take_reader(const Stamp& file) {
  {
    const std::lock_guard lock(m_readers_mutex);
    std::erase_if(m_idle_readers, [&](const auto& reader) { return !reader->serves(file); });
    if (!m_idle_readers.empty()) {
      std::unique_ptr<Handle> reader = std::move(m_idle_readers.back());
      m_idle_readers.pop_back();
      return reader;
    }
  }
  check_permissions();
  if (m_mode == StoreMode::writable) {
    try {
      return open_writable(file);
    } catch (const DamagedDatabase&) {
      throw;
    } catch (const Error&) {
      // A read-only folder or a full disk still serves hits.
    }
  }
  return open_frozen(file);
}

// Those opened while the store was read-only would miss new writes, and SQLite would give the
// writer their read-only shared memory.
void Database::close_idle_readers() {
  const std::lock_guard lock(m_readers_mutex);
  m_idle_readers.clear();
}

std::unique_ptr<File> Database::lock_writes() const {
  make_private_folder(m_directory);
  auto file = std::make_unique<File>(m_directory + "/locks", O_RDWR | O_CREAT);
  if (!file->try_lock(0, k_write_lock_timeout)) {
    fail("another process has been writing it for over {} s", k_write_lock_timeout.count());
  }
  return file;
}

// Under another name, so that no reader ever sees a database without its tables.
void Database::create() const {
  const std::string draft = m_path + ".new";
  for (const std::string& stale :
       {draft, draft + "-wal", draft + "-shm", m_path + "-wal", m_path + "-shm"}) {
    unlink(stale.c_str());
  }
  File(draft, O_WRONLY | O_CREAT | O_EXCL).write({});
  {
    Connection connection(draft, SQLITE_OPEN_READWRITE);
    connection.run_script(
        "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = FULL; BEGIN");
    connection.run_script(k_schema);
    connection.run_script(fmt::format("PRAGMA user_version = {}", k_schema_version).c_str());
    connection.run_script("COMMIT; PRAGMA journal_mode = WAL");
  }
  if (std::rename(draft.c_str(), m_path.c_str()) != 0) {
    throw_errno(m_path);
  }
}

void Database::transact(const Work& work) {
  // Any exception closes the connection, which rolls back.
  std::unique_ptr<Handle> writer = std::move(m_writer);
  const bool is_new = stamp().inode == 0;
  if (is_new) {
    create();
  }
  if (const Stamp file = stamp(); !writer || !writer->serves(file)) {
    check_permissions();
    close_idle_readers();
    writer = open_writable(file);
  }
  Connection& connection = writer->connection;
  if (is_new) {
    // There is nothing to lose yet, and a first load is waiting. The first checkpoint syncs.
    connection.run_script("PRAGMA synchronous = OFF");
  }
  connection.run("BEGIN IMMEDIATE");
  require_known_schema(connection);
  work(connection);
  connection.run("COMMIT");
  m_writer = std::move(writer);
  m_needs_checkpoint = true;
}

// Needs the write lock. Another thread or process may have got there first.
void Database::set_aside(const Stamp& file, const std::string& cause) const {
  if (!stamp().is_same_file(file)) {
    return;
  }
  try {
    open_frozen(file);  // Throws if the tables changed because a newer opkiln took over.
  } catch (const DamagedDatabase&) {
    // As expected.
  }
  const std::string aside = set_aside_path();
  if (std::rename(m_path.c_str(), aside.c_str()) != 0) {
    throw_errno(m_path);
  }
  m_on_set_aside(fmt::format("the cache was damaged ({}), and is set aside as {}", cause, aside));
}

}  // namespace opkiln::cache
