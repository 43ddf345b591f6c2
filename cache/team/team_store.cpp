#include "cache/team/team_store.hpp"

#include <algorithm>
#include <random>
#include <set>
#include <thread>

#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

// A server that answers every GET with some page would otherwise be walked until the deadline.
constexpr int k_max_useless_slots_in_a_row = 64;
constexpr std::chrono::milliseconds k_longest_back_off{500};

std::string blob_name(const Digest& digest) { return "v1/blobs/" + digest.hex(); }

std::string index_name(const Digest& key) { return fmt::format("v1/keys/{}.index", key.hex()); }

std::string slot_name(const Digest& key, std::uint64_t slot) {
  return fmt::format("v1/keys/{}.{}", key.hex(), slot);
}

// Publishers that lost one slot together would go on to collide at the next.
void back_off(Clock::duration lost_claim) {
  const Clock::duration longest = std::min<Clock::duration>(16 * lost_claim, k_longest_back_off);
  std::this_thread::sleep_for(longest * (std::random_device()() % 100) / 100);
}

// Whether `signer` has published this very build, though perhaps with another compile time.
bool lists(const Catalog& catalog, const Record& record, const std::string& signer) {
  const Digest id = record.id();
  return std::ranges::any_of(catalog.records, [&](const SignedRecord& entry) {
    if (entry.signature.signer != signer) {
      return false;
    }
    try {
      const Record listed = decode_record(entry.body);
      return listed.artifact == record.artifact && listed.id() == id &&
             entry.signature.covers(Digest::of(entry.body));
    } catch (const BadData&) {
      return false;
    }
  });
}

}  // namespace

TeamStore::TeamStore(const Remote& remote, const Patience& patience)
    : m_patience(patience),
      m_objects(remote.kind == Remote::Kind::folder ? open_folder_store(remote, m_patience)
                                                    : open_http_store(remote, m_patience)) {}

std::optional<TeamEntry> TeamStore::find(const Digest& key, Trust& trust, const Rank& rank) {
  Catalog catalog = read_index(key);
  if (std::optional<TeamEntry> entry = fetch_best(take_trusted(key, catalog, trust), rank)) {
    return entry;
  }
  read_new_slots(key, catalog, Reach::first_gap);
  return fetch_best(take_trusted(key, catalog, trust), rank);
}

std::vector<TeamRecord> TeamStore::records(const Digest& key, Trust& trust) {
  Catalog catalog = read_index(key);
  read_new_slots(key, catalog, Reach::first_gap);
  return take_trusted(key, catalog, trust);
}

bool TeamStore::publish(const Record& record, const std::string& artifact,
                        const SigningKey& signing_key) {
  bool has_written = publish_artifact(record, artifact);
  const Digest& key = record.key;
  const SignedRecord entry = SignedRecord::sign(record, signing_key);
  const std::string slot = Catalog{.records = {entry}}.encode();

  Catalog catalog = read_index(key);
  bool is_index_stale = read_new_slots(key, catalog, Reach::past_gaps);
  while (!lists(catalog, record, signing_key.public_key())) {
    is_index_stale = true;
    const Clock::time_point start = Clock::now();
    if (m_objects->claim(slot_name(key, catalog.next_slot), slot)) {
      has_written = true;
      ++catalog.next_slot;
      catalog.add(entry);
    } else {
      back_off(Clock::now() - start);
      catalog.skip_slot();
      read_new_slots(key, catalog, Reach::past_gaps);
    }
  }
  // Our index would leave out what a newer opkiln published. Readers still find our slot.
  while (is_index_stale && m_objects->needs_index() && !m_has_met_newer_catalog) {
    m_objects->replace(index_name(key), catalog.encode());
    is_index_stale = read_new_slots(key, catalog, Reach::past_gaps);
  }
  return has_written;
}

// Nothing if it is absent, and an empty catalog if it is damaged or newer.
std::optional<Catalog> TeamStore::read_catalog(const std::string& name) {
  try {
    const auto bytes = m_objects->get(name, max_compressed_size(k_max_catalog_size));
    return bytes ? std::optional(Catalog::decode(*bytes)) : std::nullopt;
  } catch (const BadData& fault) {
    m_has_met_newer_catalog |= dynamic_cast<const NewerFormat*>(&fault) != nullptr;
    m_rejections.push_back(fmt::format("{}: {}", name, fault.what()));
    return Catalog{};
  }
}

Catalog TeamStore::read_index(const Digest& key) {
  return read_catalog(index_name(key)).value_or(Catalog{});
}

// Returns whether there were any records.
bool TeamStore::read_new_slots(const Digest& key, Catalog& catalog, Reach reach) {
  std::size_t found = 0;
  const auto absorb = [&](std::uint64_t slot) {
    std::optional<Catalog> content = read_catalog(slot_name(key, slot));
    if (content && !content->records.empty()) {
      catalog.add(std::move(content->records.front()));
      ++found;
    }
    return content.has_value();
  };
  if (reach == Reach::past_gaps) {
    std::erase_if(catalog.holes, absorb);
  }
  for (int useless = 0; useless < k_max_useless_slots_in_a_row;) {
    const std::size_t found_before = found;
    if (absorb(catalog.next_slot)) {
      ++catalog.next_slot;
    } else if (reach == Reach::past_gaps &&
               m_objects->is_taken(slot_name(key, catalog.next_slot))) {
      catalog.skip_slot();
    } else {
      return found > 0;
    }
    useless = found > found_before ? 0 : useless + 1;
  }
  fail<RemoteFault>("it serves something other than opkiln's records (is the URL right?)");
}

// Newest first. Leaves the catalog with no records.
std::vector<TeamRecord> TeamStore::take_trusted(const Digest& key, Catalog& catalog, Trust& trust) {
  std::vector<TeamRecord> trusted;
  for (; !catalog.records.empty(); catalog.records.pop_back()) {
    const SignedRecord& entry = catalog.records.back();
    try {
      auto record = std::make_shared<Record>(entry.open(trust));
      if (record->key != key) {
        fail<BadData>("a record belongs to another key");
      }
      trusted.push_back({std::move(record), entry.signature});
    } catch (const BadData& fault) {
      m_rejections.emplace_back(fault.what());
    }
  }
  return trusted;
}

std::optional<TeamEntry> TeamStore::fetch_best(std::vector<TeamRecord> candidates,
                                               const Rank& rank) {
  std::set<Digest> tried;
  const Clock::time_point start = Clock::now();
  candidates = in_rank_order(std::move(candidates), rank);
  m_patience.deadline += Clock::now() - start;
  for (const TeamRecord& candidate : candidates) {
    if (!tried.insert(candidate.record->artifact).second) {
      continue;
    }
    const std::string name = blob_name(candidate.record->artifact);
    try {
      if (std::optional<TeamEntry> entry = fetch(candidate)) {
        return entry;
      }
      m_rejections.push_back(name + ": it is missing");
    } catch (const BadData& fault) {
      m_rejections.push_back(fmt::format("{}: {}", name, fault.what()));
    }
  }
  return std::nullopt;
}

std::optional<TeamEntry> TeamStore::fetch(const TeamRecord& candidate) {
  const Record& record = *candidate.record;
  std::optional<std::string> compressed =
      m_objects->get(blob_name(record.artifact), max_compressed_size(record.artifact_size));
  if (!compressed) {
    return std::nullopt;
  }
  std::string artifact = decompress_checked(*compressed, record.artifact_size, record.artifact);
  return TeamEntry{candidate, std::move(artifact), std::move(*compressed)};
}

bool TeamStore::publish_artifact(const Record& record, const std::string& artifact) {
  try {
    if (fetch({std::make_shared<Record>(record)})) {
      return false;
    }
    m_objects->put(blob_name(record.artifact), compress(artifact));
  } catch (const BadData&) {
    m_objects->replace(blob_name(record.artifact), compress(artifact));
  }
  return true;
}

}  // namespace opkiln::cache
