// The layout of a team store, the same on S3, HTTP and a folder:
//
//   v1/blobs/DIGEST     an artifact
//   v1/keys/KEY.0, .1   slots: one signed record each, written by whoever claims the number
//   v1/keys/KEY.index   a copy of all the slots, so that a hit takes two requests
//
// A list, such as that of all withdrawals, is a record under a key that is made of its name. Lists
// only say where to look, so whoever signed one counts.
//
// Slots cannot be lost in a race, but a slow publisher can overwrite a newer index. So each
// publisher looks for new slots after writing the index, and writes it again if there are any.
// Whoever writes last then sees the slot of everyone who wrote before.
#pragma once

#include "cache/rank.hpp"
#include "cache/team/catalog.hpp"
#include "cache/team/object_store.hpp"

namespace opkiln::cache {

struct TeamRecord {
  std::shared_ptr<const Record> record;
  Signature signature;
  std::time_t published = 0;  // Only `survey` fills this in.
};

// A record that says that another of its key is not to be used or published again.
Record withdrawal_of(const Record& record);
inline bool is_withdrawal(const Record& record) { return record.kind == "withdrawal"; }

// Its items are those of withdrawal_item.
constexpr const char* k_withdrawals_list = "withdrawals";
// The key of the record that a withdrawal is for, a blank, and that record's id.
inline std::string withdrawal_item(const Record& withdrawal) {
  return withdrawal.key.hex() + " " + withdrawal.inputs;
}
// Its items are the keys under which that package has had wheels.
inline std::string wheels_list(const std::string& package) { return "wheels of " + package; }

// For one thread. Every call may throw RemoteFault.
class TeamStore {
 public:
  // Takes a record and its compressed artifact, and throws BadData if that is damaged.
  using Receive = std::function<void(const TeamRecord&, const Spool&)>;
  using Choose = std::function<bool(const Record&)>;
  enum class Publication { was_there, written, withdrawn };

  // Large artifacts pass through files in `spool_dir`.
  TeamStore(const Remote& remote, RetryPolicy retry_policy, std::string spool_dir = {});

  void spool_in(std::string folder) { m_spool_dir = std::move(folder); }

  // Hands over the best record that has a sound artifact. False if there is none.
  bool fetch(const Digest& key, Trust& trust, const Rank& rank, const Receive& receive);
  std::vector<TeamRecord> records(const Digest& key, Trust& trust);
  // The ids of the records of the latest call's key that have trusted withdrawals, in hexadecimal.
  const std::set<std::string>& withdrawn() const { return m_withdrawn; }

  std::set<std::string> read_list(const std::string& name);
  void amend_list(const std::string& name, const Words& added, const Words& removed,
                  const SigningKey& signing_key);

  // Repairs whatever is missing or damaged of this entry.
  Publication publish(const Record& record, const Spool& compressed, const SigningKey& signing_key,
                      Trust& trust);

  // Nothing if this store or user cannot list.
  std::optional<std::set<Digest>> keys();
  // All of a key's records, whoever signed them, and its withdrawals.
  std::vector<TeamRecord> survey(const Digest& key);
  // Takes the chosen records out, after adding `replacements`. Their artifacts stay.
  void remove(const Digest& key, const Choose& is_chosen,
              const std::vector<SignedRecord>& replacements);
  bool remove_artifact(const Digest& artifact);

  // Why each entry that was met and not used was rejected.
  const Words& rejections() const { return m_rejections; }
  const Remark& remark() const { return m_objects->remark(); }

 private:
  enum class Reach { first_gap, past_gaps };

  std::optional<Catalog> read_catalog(const std::string& name);
  Catalog read_index(const Digest& key);
  Catalog read_all(const Digest& key);
  bool read_new_slots(const Digest& key, Catalog& catalog, Reach reach);
  std::vector<TeamRecord> take_trusted(const Digest& key, Catalog& catalog, Trust& trust);
  bool fetch_best(std::vector<TeamRecord> candidates, const Rank& rank, const Receive& receive);
  std::optional<StoredObject> download(const Record& record);
  bool publish_artifact(const Record& record, const Spool& compressed);
  bool claim_slot(const Digest& key, Catalog& catalog, const SignedRecord& entry);
  void write_index(const Digest& key, Catalog& catalog, const Choose& is_left_out);

  RetryPolicy m_retry_policy;
  std::string m_spool_dir;
  std::unique_ptr<ObjectStore> m_objects;
  Words m_rejections;
  Digest m_withdrawn_key;
  std::set<std::string> m_withdrawn;
  Clock::duration m_round_trip = Clock::duration::max();
  bool m_has_met_newer_catalog = false;
};

}  // namespace opkiln::cache
