#include "cache/local/tables.hpp"

#include <algorithm>
#include <chrono>

#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/local/artifact_files.hpp"
#include "cache/local/sqlite.hpp"

#define OPKILN_SELECT_ROWS "SELECT key, body, signer, signature, last_used, prewarmed FROM records "

namespace opkiln::cache {
namespace {

constexpr std::string_view k_record_count = "records";
constexpr std::int64_t k_ample_records = 4096;

void add_to_counter(Connection& connection, std::string_view name, std::int64_t amount) {
  if (amount != 0) {
    connection.run(
        "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = value + ?2",
        name, amount);
  }
}

std::int64_t read_counter(Connection& connection, std::string_view name) {
  return connection.number("SELECT value FROM counters WHERE name = ?", name);
}

void count_evictions(Connection& connection, std::int64_t amount) {
  add_to_counter(connection, k_counters[static_cast<std::size_t>(Counter::evictions)].name, amount);
}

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
    count_evictions(connection, 1);
  }
}

bool has_artifact(Connection& connection, const Digest& artifact) {
  return connection.number("SELECT 1 FROM artifacts WHERE digest = ?", artifact) != 0;
}

std::uint64_t size_of_files(Connection& connection) {
  std::uint64_t total = 0;
  for (const auto& [artifact, size] : ArtifactFiles(connection.directory()).sizes()) {
    total += has_artifact(connection, artifact) ? size : 0;
  }
  return total;
}

// Other records may share the artifact, so it keeps its number; but its bytes may be damaged.
std::int64_t write_artifact(Connection& connection, NewRow& added) {
  const Digest& digest = added.row.record->artifact;
  added.stage(connection.directory());
  const std::shared_ptr<PendingFile> file = std::move(added.staged);
  connection.run(
      "INSERT INTO artifacts VALUES (NULL, ?1, zeroblob(?2))"
      " ON CONFLICT (digest) DO UPDATE SET data = zeroblob(?2)",
      digest, file ? 0 : static_cast<std::int64_t>(added.artifact.size()));
  const std::int64_t number =
      connection.number("SELECT number FROM artifacts WHERE digest = ?", digest);
  if (file) {
    file->replace(false);
  } else {
    connection.write_artifact(number, added.artifact);
  }
  return number;
}

// Prewarmed records go last, but old ones must leave daily work a quarter of the store.
Row next_to_evict(Connection& connection, const Row& first_ordinary, std::uint64_t max_size) {
  const std::vector<Row> prewarmed = collect_rows(connection.query(
      OPKILN_SELECT_ROWS "WHERE prewarmed = 1 AND last_used < ? ORDER BY last_used LIMIT 1",
      first_ordinary.use.time));
  if (prewarmed.empty()) {
    return first_ordinary;
  }
  Query ordinary = connection.query(
      "SELECT count(*), sum(size) FROM (SELECT length(r.data) + length(a.data) AS size"
      " FROM records r JOIN artifacts a ON a.number = artifact WHERE prewarmed = 0 LIMIT ?)",
      k_ample_records);
  ordinary.next();
  const bool has_its_share = ordinary.number(0) == k_ample_records ||
                             ordinary.number(1) + size_of_files(connection) > max_size / 4;
  return has_its_share ? first_ordinary : prewarmed[0];
}

void check_stored_size(const Record& record, const char* part, std::uint64_t size,
                       std::size_t limit) {
  if (size > limit) {
    fail("{} is not cached, since its {} is over the limit of {} MiB. {}", record.op, part,
         limit >> 20, record.kind == k_wheel_kind ? "Build it for fewer GPUs." : "Split the op.");
  }
}

}  // namespace

Use Use::now(bool prewarmed) {
  return {std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1),
          prewarmed};
}

NewRow::NewRow(const Record& source, Spool compressed_artifact, Signature signed_by, bool prewarmed)
    : artifact(std::move(compressed_artifact)) {
  const std::string encoded = encode_record(source);
  check_stored_size(source, "artifact", source.artifact_size, source.max_artifact_size());
  check_stored_size(source, "record", encoded.size(), k_max_record_size);
  row = {{source.key, Digest::of(encoded)},
         std::move(signed_by),
         Use::now(prewarmed),
         std::make_shared<Record>(source)};
  body = compress(encoded);
}

void NewRow::stage(const std::string& store) {
  if (!staged && ArtifactFiles::suit(*row.record, artifact.size())) {
    staged = ArtifactFiles(store).write(row.record->artifact, artifact);
  }
}

Upload Upload::of(const Record& record) {
  const std::string variant = record.variant.empty() ? "" : " " + record.variant;
  return {record.key, record.id(),
          record.op + variant + (record.target.empty() ? "" : " for " + record.target)};
}

namespace tables {

std::vector<Row> rows_of_key(Connection& connection, const Digest& key) {
  return collect_rows(connection.query(OPKILN_SELECT_ROWS "WHERE key = ?", key));
}

std::vector<Row> latest_rows_of_op(Connection& connection, const std::string& op) {
  return collect_rows(connection.query(
      OPKILN_SELECT_ROWS "WHERE op = ? ORDER BY number DESC LIMIT ?", op, k_max_records_of_op));
}

std::vector<Row> all_rows(Connection& connection) {
  return collect_rows(connection.query(OPKILN_SELECT_ROWS));
}

bool has(Connection& connection, const RowId& id) {
  return connection.number("SELECT 1 FROM records WHERE key = ? AND body = ?", id.key, id.body) !=
         0;
}

std::optional<std::string> read_record(Connection& connection, const RowId& id) {
  Query query =
      connection.query("SELECT data FROM records WHERE key = ? AND body = ?", id.key, id.body);
  if (!query.next()) {
    return std::nullopt;
  }
  std::string body = decompress(query.bytes(0), k_max_record_size);
  if (Digest::of(body) != id.body) {
    fail<BadData>("it does not match its digest");
  }
  return body;
}

// The join tells a lost artifact, which is damage, from a record that has just been evicted.
bool read_artifact(Connection& connection, const Row& row, const Sink& plain,
                   const Sink& compressed) {
  Query query = connection.query(
      "SELECT artifacts.number, typeof(artifacts.data) FROM records"
      " LEFT JOIN artifacts ON artifacts.number = artifact WHERE key = ? AND body = ?",
      row.id.key, row.id.body);
  if (!query.next()) {
    return false;
  }
  if (query.bytes(1) != "blob") {
    fail<BadData>("its artifact is missing");
  }
  const auto frame = [&](const Sink& sink) {
    const Sink both = [&](std::string_view piece) {
      sink(piece);
      if (compressed) {
        compressed(piece);
      }
    };
    if (!connection.read_artifact(query.number(0), both)) {
      ArtifactFiles(connection.directory()).read(row.record->artifact, both);
    }
  };
  decompress_checked(frame, row.record->artifact_size, row.record->artifact, plain);
  return true;
}

RowId insert(Connection& connection, NewRow& added) {
  Row row = added.row;
  const Record& record = *row.record;
  const Digest id = record.id();
  // Our own build may come back in a bundle. It keeps its messages, and still needs no trust.
  const std::vector<Row> own =
      collect_rows(connection.query(
          OPKILN_SELECT_ROWS "WHERE key = ? AND id = ? AND length(signer) = 0 AND body != ?"
                             " AND artifact = (SELECT number FROM artifacts WHERE digest = ?)",
          record.key, id, row.id.body, record.artifact));
  if (!own.empty() && !row.signature.signer.empty()) {
    write_artifact(connection, added);
    note_use(connection, own[0].id, row.use);
    return own[0].id;
  }
  const std::vector<Row> replaced = collect_rows(
      connection.query(OPKILN_SELECT_ROWS "WHERE key = ? AND (body = ? OR id = ? AND signer = ?)",
                       record.key, row.id.body, id, row.signature.signer));
  for (const Row& old : replaced) {
    row.use.prewarmed |= old.use.prewarmed;
    if (old.signature.signer.empty()) {
      row.signature = {};
    }
    remove(connection, old.id);
  }
  const std::int64_t artifact = write_artifact(connection, added);
  connection.run("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                 record.key, row.id.body, id, record.fingerprint, record.target, record.op,
                 artifact, row.signature.signer, row.signature.value, row.use.prewarmed,
                 row.use.time, added.body);
  add_to_counter(connection, k_record_count, 1);

  std::vector<Row> header_sets = collect_rows(
      connection.query(OPKILN_SELECT_ROWS "WHERE key = ? AND fingerprint = ? AND target = ?",
                       record.key, record.fingerprint, record.target));
  // Prewarm promises that what it built is there, however many header sets it was given.
  std::erase_if(header_sets, [](const Row& other) { return other.use.prewarmed; });
  keep_best(connection, std::move(header_sets), k_max_header_sets, row);
  keep_best(connection, rows_of_key(connection, record.key), k_max_records_per_key, row);
  return row.id;
}

bool remove(Connection& connection, const RowId& id) {
  const std::int64_t artifact =
      connection.number("SELECT artifact FROM records WHERE key = ? AND body = ?", id.key, id.body);
  connection.run("DELETE FROM records WHERE key = ? AND body = ?", id.key, id.body);
  if (connection.number("SELECT changes()") == 0) {
    return false;
  }
  connection.run(
      "DELETE FROM artifacts WHERE number = ?1"
      " AND NOT EXISTS (SELECT 1 FROM records WHERE artifact = ?1)",
      artifact);
  add_to_counter(connection, k_record_count, -1);
  return true;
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
    if (!remove(connection, next_to_evict(connection, oldest[0], max_size).id)) {
      throw DamagedDatabase("an index names a record that is not there");
    }
  }
  count_evictions(connection, evicted);
  return evicted;
}

std::uint64_t size(Connection& connection) {
  return (connection.number("PRAGMA page_count") - connection.number("PRAGMA freelist_count")) *
             connection.number("PRAGMA page_size") +
         size_of_files(connection);
}

void remove_unused_files(Connection& connection) {
  const ArtifactFiles files(connection.directory());
  for (const auto& [artifact, size] : files.sizes()) {
    if (!has_artifact(connection, artifact)) {
      files.remove(artifact);
    }
  }
  files.remove_abandoned();
}

void count(Connection& connection, const Counters& amounts) {
  for (std::size_t index = 0; index < k_counters.size(); ++index) {
    add_to_counter(connection, k_counters[index].name, amounts.values[index]);
  }
  for (const auto& [jit, of_jit] : amounts.of_jits) {
    for (const auto& [name, counter] : k_jit_counters) {
      add_to_counter(connection, fmt::format("{}/{}", name, jit), of_jit.*counter);
    }
  }
}

Usage usage(Connection& connection) {
  Usage usage{read_counter(connection, k_record_count), static_cast<std::int64_t>(size(connection)),
              connection.number("SELECT count(*) FROM uploads")};
  for (std::size_t index = 0; index < k_counters.size(); ++index) {
    usage.counters.values[index] = read_counter(connection, k_counters[index].name);
  }
  for (Query query = connection.query("SELECT name, value FROM counters"); query.next();) {
    const Words parts = split(query.bytes(0), "/");
    for (const auto& [name, counter] : k_jit_counters) {
      if (parts.size() == 2 && parts[0] == name) {
        usage.counters.of_jits[parts[1]].*counter = query.number(1);
      }
    }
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

void cancel_uploads(Connection& connection, const Upload& upload) {
  connection.run("DELETE FROM uploads WHERE key = ? AND id = ?", upload.key, upload.id);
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
