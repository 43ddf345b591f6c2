// The SQL of the store. What changes a table must run inside Database::write.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/spool.hpp"
#include "cache/local/counters.hpp"
#include "cache/record.hpp"
#include "cache/signing.hpp"

namespace opkiln::cache {

class Connection;

struct RowId {
  Digest key;
  Digest body;  // Of the encoded record.

  auto operator<=>(const RowId&) const = default;
};

struct Use {
  std::int64_t time = 0;  // Microseconds since 1970.
  bool prewarmed = false;

  static Use now(bool prewarmed);
};

struct Row {
  RowId id;
  Signature signature;
  Use use;
  std::shared_ptr<const Record> record;  // Store fills this in.
};

// A record and its artifact, compressed before any lock is taken.
struct NewRow {
  // Throws Error if the record or its artifact is over its size limit.
  NewRow(const Record& source, Spool compressed_artifact, Signature signed_by, bool prewarmed);

  // Writes the artifact's file, if it gets one, so that an insert need only rename it.
  void stage(const std::string& store);

  Row row;
  std::string body;
  Spool artifact;
  std::shared_ptr<PendingFile> staged;
};

struct Upload {
  Digest key;
  Digest id;          // Record::id(), so that a rebuild keeps its place in the queue.
  std::string label;  // Names it in messages.

  static Upload of(const Record& record);
};

struct Usage {
  std::int64_t records = 0;
  std::int64_t size = 0;
  std::int64_t queued_uploads = 0;
  Counters counters;
};

namespace tables {

// Most recently used first.
std::vector<Row> rows_of_key(Connection& connection, const Digest& key);
std::vector<Row> latest_rows_of_op(Connection& connection, const std::string& op);
std::vector<Row> all_rows(Connection& connection);
bool has(Connection& connection, const RowId& id);

// Uncompressed, or nothing if the row is gone. Both throw BadData for damage.
std::optional<std::string> read_record(Connection& connection, const RowId& id);
// Either sink may be empty. What they were given is sound only if it returns true.
bool read_artifact(Connection& connection, const Row& row, const Sink& plain,
                   const Sink& compressed);

// Returns the row that holds it, which is this machine's own if it has built the same.
RowId insert(Connection& connection, NewRow& added);
// False if it was not there.
bool remove(Connection& connection, const RowId& id);
void note_use(Connection& connection, const RowId& id, const Use& use);

// Removes the least recently used records, prewarmed ones last and those with a `spared` body
// never, until the file is within `max_size`. Returns how many went.
std::int64_t evict(Connection& connection, std::uint64_t max_size, const Digest& spared = {});
std::uint64_t size(Connection& connection);
// Deletes the files of artifacts that are gone.
void remove_unused_files(Connection& connection);

void count(Connection& connection, const Counters& amounts);
Usage usage(Connection& connection);

// Empty if SQLite finds nothing wrong with the file.
std::string integrity_fault(Connection& connection);

void queue_upload(Connection& connection, const std::string& remote, const Upload& upload);
void remove_upload(Connection& connection, const std::string& remote, const Upload& upload);
void cancel_uploads(Connection& connection, const Upload& upload);
std::vector<Upload> uploads(Connection& connection, const std::string& remote);

}  // namespace tables
}  // namespace opkiln::cache
