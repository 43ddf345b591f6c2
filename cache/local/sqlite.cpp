#include "cache/local/sqlite.hpp"

#include <sqlite3.h>

#include <cstring>

#include "base/text.hpp"
#include "cache/encoding.hpp"
#include "cache/local/schema.hpp"

namespace opkiln::cache {
namespace {

constexpr int k_busy_timeout_ms = 5000;
constexpr int k_blob_piece_size = 1 << 20;

void check_status(sqlite3* handle, int status) {
  if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) {
    return;
  }
  const std::string message = sqlite3_errmsg(handle);
  const int cause = sqlite3_system_errno(handle);
  // SQLITE_ERROR has many causes. It is damage only if a table or a column is gone.
  if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB ||
      (status == SQLITE_ERROR &&
       sqlite3_exec(handle, k_every_column, nullptr, nullptr, nullptr) == SQLITE_ERROR)) {
    throw DamagedDatabase(message);
  }
  if ((status == SQLITE_IOERR || status == SQLITE_CANTOPEN) && cause != 0) {
    fail("{} ({})", message, std::strerror(cause));
  }
  throw Error(message);
}

}  // namespace

Query::~Query() { sqlite3_reset(m_statement); }

bool Query::next() {
  const int status = sqlite3_step(m_statement);
  check_status(sqlite3_db_handle(m_statement), status);
  return status == SQLITE_ROW;
}

std::int64_t Query::number(int column) const { return sqlite3_column_int64(m_statement, column); }

std::string_view Query::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(m_statement, column));
  return {data, static_cast<std::size_t>(sqlite3_column_bytes(m_statement, column))};
}

Digest Query::digest(int column) const {
  if (bytes(column).size() != sizeof(Digest)) {
    throw DamagedDatabase("a digest has the wrong length");
  }
  return Decoder(bytes(column)).digest();
}

void Query::bind(int index, std::int64_t value) { sqlite3_bind_int64(m_statement, index, value); }

void Query::bind(int index, std::string_view value) {
  const char* never_null = value.empty() ? "" : value.data();
  check_status(sqlite3_db_handle(m_statement),
               sqlite3_bind_blob64(m_statement, index, never_null, value.size(), SQLITE_STATIC));
}

void Query::bind(int index, const Digest& value) { bind(index, bytes_of(value)); }

Connection::Connection(const std::string& name, int flags) : m_handle(nullptr, sqlite3_close) {
  sqlite3* handle = nullptr;
  const int status = sqlite3_open_v2(name.c_str(), &handle, flags | SQLITE_OPEN_NOMUTEX, nullptr);
  m_handle.reset(handle);
  check_status(handle, status);
  sqlite3_busy_timeout(handle, k_busy_timeout_ms);
}

void Connection::run_script(const char* sql) {
  check_status(m_handle.get(), sqlite3_exec(m_handle.get(), sql, nullptr, nullptr, nullptr));
}

std::string Connection::directory() const {
  return parent_of(sqlite3_db_filename(m_handle.get(), "main"));
}

Connection::Blob Connection::open_artifact(std::int64_t row, bool for_writing) {
  sqlite3_blob* blob = nullptr;
  check_status(m_handle.get(), sqlite3_blob_open(m_handle.get(), "main", "artifacts", "data", row,
                                                 for_writing ? 1 : 0, &blob));
  return {blob, sqlite3_blob_close};
}

bool Connection::read_artifact(std::int64_t row, const Sink& sink) {
  const Blob blob = open_artifact(row, false);
  const int size = sqlite3_blob_bytes(blob.get());
  std::string piece;
  for (int offset = 0; offset < size; offset += k_blob_piece_size) {
    const int count = std::min(k_blob_piece_size, size - offset);
    piece.resize(count);
    check_status(m_handle.get(), sqlite3_blob_read(blob.get(), piece.data(), count, offset));
    sink(piece);
  }
  return size > 0;
}

void Connection::write_artifact(std::int64_t row, const Spool& bytes) {
  const Blob blob = open_artifact(row, true);
  int offset = 0;
  bytes.pour_into([&](std::string_view piece) {
    const int count = static_cast<int>(piece.size());
    check_status(m_handle.get(), sqlite3_blob_write(blob.get(), piece.data(), count, offset));
    offset += count;
  });
}

bool Connection::try_checkpoint() {
  sqlite3_busy_timeout(m_handle.get(), 0);
  const int status = sqlite3_wal_checkpoint_v2(m_handle.get(), nullptr, SQLITE_CHECKPOINT_TRUNCATE,
                                               nullptr, nullptr);
  sqlite3_busy_timeout(m_handle.get(), k_busy_timeout_ms);
  if (status != SQLITE_BUSY) {
    check_status(m_handle.get(), status);
  }
  return status == SQLITE_OK;
}

sqlite3_stmt* Connection::prepared(const char* sql) {
  auto found = m_statements.find(sql);
  if (found == m_statements.end()) {
    sqlite3_stmt* statement = nullptr;
    check_status(m_handle.get(), sqlite3_prepare_v2(m_handle.get(), sql, -1, &statement, nullptr));
    found = m_statements.try_emplace(sql, statement, sqlite3_finalize).first;
  }
  return found->second.get();
}

}  // namespace opkiln::cache
