// The layout of a team store, the same on S3, HTTP and a folder:
//
//   v1/blobs/DIGEST     an artifact
//   v1/keys/KEY.0, .1   slots: one signed record each, written once by whoever claims the number
//   v1/keys/KEY.index   a copy of all the slots, so that a hit takes two requests
//
// Slots cannot be lost in a race, but a slow publisher can overwrite a newer index. So each
// publisher looks for new slots after writing the index, and writes it again if there are any.
// Whoever writes last then sees the slot of everyone who wrote before.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/rank.hpp"
#include "cache/team/catalog.hpp"
#include "cache/team/object_store.hpp"

namespace opkiln::cache {

struct TeamRecord {
  std::shared_ptr<const Record> record;
  Signature signature;
};

struct TeamEntry : TeamRecord {
  std::string artifact;
  std::string compressed;
};

// For one lookup or upload, in one thread. Every call may throw RemoteFault.
class TeamStore {
 public:
  TeamStore(const Remote& remote, const Patience& patience);

  std::optional<TeamEntry> find(const Digest& key, Trust& trust, const Rank& rank);
  std::vector<TeamRecord> records(const Digest& key, Trust& trust);

  // Mends whatever is missing or damaged of this entry. False if it was all there.
  bool publish(const Record& record, const std::string& artifact, const SigningKey& signing_key);

  // Moves on by the time that ranking takes, which is not the store's.
  Clock::time_point deadline() const { return m_patience.deadline; }

  // Why each entry that was met and not used was rejected.
  const std::vector<std::string>& rejections() const { return m_rejections; }

 private:
  enum class Reach { first_gap, past_gaps };

  std::optional<Catalog> read_catalog(const std::string& name);
  Catalog read_index(const Digest& key);
  bool read_new_slots(const Digest& key, Catalog& catalog, Reach reach);
  std::vector<TeamRecord> take_trusted(const Digest& key, Catalog& catalog, Trust& trust);
  std::optional<TeamEntry> fetch_best(std::vector<TeamRecord> candidates, const Rank& rank);
  std::optional<TeamEntry> fetch(const TeamRecord& candidate);
  bool publish_artifact(const Record& record, const std::string& artifact);

  Patience m_patience;
  std::unique_ptr<ObjectStore> m_objects;
  std::vector<std::string> m_rejections;
  bool m_has_met_newer_catalog = false;
};

}  // namespace opkiln::cache
