#include "cache/local/tables.hpp"

#include <algorithm>
#include <chrono>

#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/local/sqlite.hpp"

#define OPKILN_SELECT_ROWS "SELECT key, body, signer, signature, last_used, prewarmed FROM records "

namespace opkiln::cache {
namespace {

std::vector<Row> collect_rows(Query&& query) {
  std::vector<Row> rows;
  while (query.next()) {
    rows.push_back({{query.digest(0), query.digest(1)},
                    {std::string(query.bytes(2)), std::string(query.bytes(3))},
                    {query.number(4), query.number(5) != 0}});
  }
  std::ranges::sort(rows, std::greater(), [](const Row& row) { return row.use.time; });
  return rows;
}

// Removes all but the `kept` of `rows` that eviction would take last, and never `added`.
void keep_best(Connection& connection, std::vector<Row> rows, std::size_t kept, const Row& added) {
  std::ranges::sort(rows, std::greater(), [&](const Row& row) {
    return std::tuple(row.id == added.id, row.use.prewarmed, row.use.time);
  });
  for (std::size_t index = kept; index < rows.size(); ++index) {
    tables::remove(connection, rows[index].id);
    tables::count(connection, Counter::evictions, 1);
  }
}

}  // namespace

Use Use::now(bool prewarmed) {
  return {std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1),
          prewarmed};
}

NewRow::NewRow(const Record& source, std::string compressed_artifact, Signature signed_by,
               bool prewarmed)
    : artifact(std::move(compressed_artifact)) {
  const std::string encoded = encode_record(source);
  if (encoded.size() > k_max_record_size) {
    fail("the record of {} has {} bytes, over the limit of {}", source.op, encoded.size(),
         k_max_record_size);
  }
  row = {{source.key, Digest::of(encoded)},
         std::move(signed_by),
         Use::now(prewarmed),
         std::make_shared<Record>(source)};
  body = compress(encoded);
}

Upload Upload::of(const Record& record) {
  const std::string variant = record.variant.empty() ? "" : " " + record.variant;
  return {record.key, record.id(), fmt::format("{}{} for {}", record.op, variant, record.target)};
}

namespace tables {

std::vector<Row> rows_of_key(Connection& connection, const Digest& key) {
  return collect_rows(connection.query(OPKILN_SELECT_ROWS "WHERE key = ?", key));
}

std::vector<Row> rows_of_op(Connection& connection, const std::string& op) {
  return collect_rows(connection.query(OPKILN_SELECT_ROWS "WHERE op = ?", op));
}

std::vector<Row> all_rows(Connection& connection) {
  return collect_rows(connection.query(OPKILN_SELECT_ROWS));
}

bool has(Connection& connection, const RowId& id) {
  return connection.number("SELECT 1 FROM records WHERE key = ? AND body = ?", id.key, id.body) !=
         0;
}

std::optional<std::string> read_blob(Connection& connection, const Digest& digest,
                                     std::size_t limit) {
  Query query = connection.query("SELECT data FROM blobs WHERE digest = ?", digest);
  if (!query.next()) {
    return std::nullopt;
  }
  return decompress_checked(query.bytes(0), limit, digest);
}

void insert(Connection& connection, const NewRow& added) {
  Row row = added.row;
  const Record& record = *row.record;
  const Digest id = record.id();
  const std::vector<Row> replaced = collect_rows(
      connection.query(OPKILN_SELECT_ROWS "WHERE key = ? AND (body = ? OR id = ? AND signer = ?)",
                       record.key, row.id.body, id, row.signature.signer));
  for (const Row& old : replaced) {
    row.use.prewarmed |= old.use.prewarmed;
    if (old.signature.signer.empty()) {
      row.signature = {};  // Our own build came back in a bundle, and still needs no trust.
    }
    remove(connection, old.id);
  }
  const char* put_blob = "INSERT OR REPLACE INTO blobs VALUES (?, ?)";
  connection.run(put_blob, row.id.body, added.body);
  connection.run(put_blob, record.artifact, added.artifact);
  connection.run("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", record.key,
                 row.id.body, id, record.fingerprint, record.target, record.artifact, record.op,
                 row.signature.signer, row.signature.value, row.use.prewarmed, row.use.time);

  std::vector<Row> header_sets = collect_rows(
      connection.query(OPKILN_SELECT_ROWS "WHERE key = ? AND fingerprint = ? AND target = ?",
                       record.key, record.fingerprint, record.target));
  // Prewarm promises that what it built is there, however many header sets it was given.
  std::erase_if(header_sets, [](const Row& other) { return other.use.prewarmed; });
  keep_best(connection, std::move(header_sets), k_max_header_sets, row);
  keep_best(connection, rows_of_key(connection, record.key), k_max_records_per_key, row);
}

void remove(Connection& connection, const RowId& id) {
  connection.run(
      "DELETE FROM blobs WHERE digest = (SELECT artifact FROM records WHERE key = ?1 AND body = ?2)"
      " AND NOT EXISTS (SELECT 1 FROM records WHERE artifact = digest AND body != ?2)",
      id.key, id.body);
  connection.run("DELETE FROM blobs WHERE digest = ?", id.body);
  connection.run("DELETE FROM records WHERE key = ? AND body = ?", id.key, id.body);
}

void note_use(Connection& connection, const RowId& id, const Use& use) {
  connection.run(
      "UPDATE records SET last_used = max(last_used, ?), prewarmed = max(prewarmed, ?)"
      " WHERE key = ? AND body = ?",
      use.time, use.prewarmed, id.key, id.body);
}

std::int64_t evict(Connection& connection, std::uint64_t max_size, const Digest& spared) {
  std::int64_t evicted = 0;
  for (; size(connection) > max_size; ++evicted) {
    const std::vector<Row> oldest = collect_rows(connection.query(
        OPKILN_SELECT_ROWS "WHERE body != ? ORDER BY prewarmed, last_used LIMIT 1", spared));
    if (oldest.empty()) {
      break;
    }
    remove(connection, oldest[0].id);
    if (connection.number("SELECT changes()") == 0) {
      throw DamagedDatabase("an index names a record that is not there");
    }
  }
  count(connection, Counter::evictions, evicted);
  return evicted;
}

std::uint64_t size(Connection& connection) {
  return (connection.number("PRAGMA page_count") - connection.number("PRAGMA freelist_count")) *
         connection.number("PRAGMA page_size");
}

void count(Connection& connection, Counter counter, std::int64_t amount) {
  if (amount != 0) {
    connection.run(
        "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = value + ?2",
        k_counters[static_cast<std::size_t>(counter)].name, amount);
  }
}

Usage usage(Connection& connection) {
  Usage usage{connection.number("SELECT count(*) FROM records"),
              static_cast<std::int64_t>(size(connection)),
              connection.number("SELECT count(*) FROM uploads")};
  for (std::size_t index = 0; index < k_counters.size(); ++index) {
    usage.counters.values[index] =
        connection.number("SELECT value FROM counters WHERE name = ?", k_counters[index].name);
  }
  return usage;
}

std::string integrity_fault(Connection& connection) {
  Query query = connection.query("PRAGMA integrity_check(1)");
  return query.next() && query.bytes(0) != "ok" ? std::string(query.bytes(0)) : "";
}

void queue_upload(Connection& connection, const std::string& remote, const Upload& upload) {
  connection.run("INSERT OR IGNORE INTO uploads VALUES (?, ?, ?, ?)", remote, upload.key, upload.id,
                 upload.label);
}

void remove_upload(Connection& connection, const std::string& remote, const Upload& upload) {
  connection.run("DELETE FROM uploads WHERE remote = ? AND key = ? AND id = ?", remote, upload.key,
                 upload.id);
}

std::vector<Upload> uploads(Connection& connection, const std::string& remote) {
  std::vector<Upload> queued;
  Query query = connection.query("SELECT key, id, label FROM uploads WHERE remote = ?", remote);
  while (query.next()) {
    queued.push_back({query.digest(0), query.digest(1), std::string(query.bytes(2))});
  }
  return queued;
}

}  // namespace tables
}  // namespace opkiln::cache
