// Scoped use of SQLite's C interface.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "base/spool.hpp"
#include "cache/digest.hpp"

struct sqlite3;
struct sqlite3_blob;
struct sqlite3_stmt;

namespace opkiln::cache {

// The file is not a sound database with our tables. Other failures are plain Errors.
class DamagedDatabase : public Error {
 public:
  using Error::Error;
};

// One run of a statement. Strings are bound as blobs, and must outlive it.
class Query {
 public:
  template <class... Values>
  explicit Query(sqlite3_stmt* statement, const Values&... values) : m_statement(statement) {
    int index = 0;
    (bind(++index, values), ...);
  }
  Query(const Query&) = delete;
  Query& operator=(const Query&) = delete;
  ~Query();

  bool next();

  std::int64_t number(int column) const;
  std::string_view bytes(int column) const;
  Digest digest(int column) const;

 private:
  void bind(int index, std::int64_t value);
  void bind(int index, std::string_view value);
  void bind(int index, const Digest& value);

  sqlite3_stmt* m_statement;
};

// For one thread at a time. A query's `sql` is a literal, since its address finds the statement.
class Connection {
 public:
  Connection(const std::string& name, int flags);

  template <class... Values>
  Query query(const char* sql, const Values&... values) {
    return Query(prepared(sql), values...);
  }

  template <class... Values>
  void run(const char* sql, const Values&... values) {
    Query rows = query(sql, values...);
    while (rows.next()) {
    }
  }

  // The first column of the first row, or 0.
  template <class... Values>
  std::int64_t number(const char* sql, const Values&... values) {
    Query rows = query(sql, values...);
    return rows.next() ? rows.number(0) : 0;
  }

  void run_script(const char* sql);

  // The folder that holds the database.
  std::string directory() const;

  // The data of that row of `artifacts`, a piece at a time. Writing cannot change its size.
  // Reading returns false if there is none.
  bool read_artifact(std::int64_t row, const Sink& sink);
  void write_artifact(std::int64_t row, const Spool& bytes);

  // Empties the write-ahead log. False at once if a reader is in the way.
  bool try_checkpoint();

 private:
  using Blob = std::unique_ptr<sqlite3_blob, int (*)(sqlite3_blob*)>;

  sqlite3_stmt* prepared(const char* sql);
  Blob open_artifact(std::int64_t row, bool for_writing);

  // Closing rolls back an open transaction.
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> m_handle;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>> m_statements;
};

}  // namespace opkiln::cache
