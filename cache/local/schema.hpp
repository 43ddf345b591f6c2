#pragma once

namespace opkiln::cache {

// Kept in PRAGMA user_version. A store with a higher number is neither read nor changed.
inline constexpr int k_schema_version = 1;

inline constexpr const char* k_schema = R"(
  -- Compressed. `digest` is the SHA-256 of the plain bytes. Empty `data` is in a file.
  CREATE TABLE artifacts (
    number INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);

  -- `data`, the compressed record whose digest is `body`, is the truth. The columns from `id` to
  -- `op` repeat parts of it. It is in the row, and the artifact is named by its number, because in
  -- a large store each tree that a hit must search costs a read from the file.
  CREATE TABLE records (
    number INTEGER PRIMARY KEY, key BLOB NOT NULL, body BLOB NOT NULL,
    id BLOB NOT NULL, fingerprint BLOB NOT NULL, target BLOB NOT NULL, op BLOB NOT NULL,
    artifact INTEGER NOT NULL, signer BLOB NOT NULL, signature BLOB NOT NULL,
    prewarmed INTEGER NOT NULL, last_used INTEGER NOT NULL, data BLOB NOT NULL,
    UNIQUE (key, body));
  CREATE INDEX records_by_artifact ON records (artifact);
  CREATE INDEX records_by_op ON records (op);
  CREATE INDEX records_by_use ON records (prewarmed, last_used);

  CREATE TABLE uploads (
    remote BLOB NOT NULL, key BLOB NOT NULL, id BLOB NOT NULL, label BLOB NOT NULL,
    PRIMARY KEY (remote, key, id)) WITHOUT ROWID;

  -- Those of counters.hpp, and `records`, since counting rows would read them all.
  CREATE TABLE counters (name BLOB PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
)";

inline constexpr const char* k_every_column = R"(
  SELECT a.number, digest, a.data, r.number, r.key, body, r.id, fingerprint, target, op, artifact,
    signer, signature, prewarmed, last_used, r.data, remote, u.key, u.id, label, name, value
  FROM artifacts a, records r, uploads u, counters LIMIT 0)";

}  // namespace opkiln::cache
