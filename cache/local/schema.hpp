#pragma once

namespace opkiln::cache {

// Kept in PRAGMA user_version. A store with a higher number is neither read nor changed.
inline constexpr int k_schema_version = 1;

inline constexpr const char* k_schema = R"(
  -- Artifacts and encoded records, compressed, by the SHA-256 of their plain bytes.
  CREATE TABLE blobs (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);

  -- The encoded record, `body`, is the truth. The columns up to `op` repeat parts of it.
  CREATE TABLE records (
    key BLOB NOT NULL, body BLOB NOT NULL, id BLOB NOT NULL, fingerprint BLOB NOT NULL,
    target BLOB NOT NULL, artifact BLOB NOT NULL, op BLOB NOT NULL,
    signer BLOB NOT NULL, signature BLOB NOT NULL,
    prewarmed INTEGER NOT NULL, last_used INTEGER NOT NULL,
    PRIMARY KEY (key, body)) WITHOUT ROWID;
  CREATE INDEX records_by_artifact ON records (artifact);
  CREATE INDEX records_by_op ON records (op);
  CREATE INDEX records_by_use ON records (prewarmed, last_used);

  CREATE TABLE uploads (
    remote BLOB NOT NULL, key BLOB NOT NULL, id BLOB NOT NULL, label BLOB NOT NULL,
    PRIMARY KEY (remote, key, id)) WITHOUT ROWID;

  CREATE TABLE counters (name BLOB PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;

  PRAGMA user_version = 1;
)";

}  // namespace opkiln::cache
