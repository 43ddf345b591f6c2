#include "cache/team/team_store.hpp"

#include <algorithm>
#include <utility>

#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

// A server that answers every GET with some page would otherwise be walked for ever.
constexpr int k_max_useless_slots_in_a_row = 64;

// In round trips. A publisher needs the least to fill a slot and write the index. Each one who
// comes back sooner than that after another costs both more requests, hence the wide spread.
constexpr int k_least_back_off = 8;
constexpr int k_first_back_off_spread = 100;
constexpr std::chrono::seconds k_longest_back_off_spread{15};

std::string blob_name(const Digest& digest) { return "v1/blobs/" + digest.hex(); }

std::string index_name(const Digest& key) { return fmt::format("v1/keys/{}.index", key.hex()); }

std::string slot_name(const Digest& key, std::uint64_t slot) {
  return fmt::format("v1/keys/{}.{}", key.hex(), slot);
}

std::optional<Digest> key_named(std::string_view name) {
  return contains(name, ".") ? Digest::from_hex(name.substr(0, name.find('.'))) : std::nullopt;
}

// Older releases pass over a record of version 3, so they neither show a list nor remove it.
Record list_record(const std::string& name, const std::set<std::string>& items = {}) {
  return {.key = Digest::of("opkiln list 1\n" + name),
          .op = name,
          .kind = "list",
          .inputs = join({items.begin(), items.end()}, "\n"),
          .version = 3};
}

// Null unless it is a record that its signer did sign.
std::shared_ptr<const Record> open_as_anyones(const SignedRecord& entry) try {
  return entry.signature.covers(Digest::of(entry.body))
             ? std::make_shared<Record>(decode_record(entry.body))
             : nullptr;
} catch (const BadData&) {
  return nullptr;
}

std::set<std::string> items_in(const Catalog& catalog) {
  std::set<std::string> items;
  for (const SignedRecord& entry : catalog.records) {
    if (const auto list = open_as_anyones(entry)) {
      std::ranges::copy(split(list->inputs, "\n"), std::inserter(items, items.end()));
    }
  }
  return items;
}

// Whether that signer has published this very build, though perhaps with another compile time.
bool lists(const Catalog& catalog, const SignedRecord& wanted) {
  const Record record = decode_record(wanted.body);
  return std::ranges::any_of(catalog.records, [&, id = record.id()](const SignedRecord& entry) {
    const auto listed =
        entry.signature.signer == wanted.signature.signer ? open_as_anyones(entry) : nullptr;
    return listed && listed->artifact == record.artifact && listed->id() == id;
  });
}

bool drop_chosen(Catalog& catalog, const TeamStore::Choose& is_chosen) {
  return is_chosen && std::erase_if(catalog.records, [&](const SignedRecord& entry) {
                        const auto record = open_as_anyones(entry);
                        return record && is_chosen(*record);
                      }) > 0;
}

}  // namespace

Record withdrawal_of(const Record& record) {
  return {.key = record.key,
          .op = record.op,
          .kind = "withdrawal",
          .variant = record.variant,
          .target = record.target,
          .toolchain = record.toolchain,
          .inputs = record.id().hex()};
}

TeamStore::TeamStore(const Remote& remote, RetryPolicy retry_policy, std::string spool_dir)
    : m_retry_policy(std::move(retry_policy)),
      m_spool_dir(std::move(spool_dir)),
      m_objects(ObjectStore::open(remote, m_retry_policy)) {}

bool TeamStore::fetch(const Digest& key, Trust& trust, const Rank& rank, const Receive& receive) {
  Catalog catalog = read_index(key);
  if (fetch_best(take_trusted(key, catalog, trust), rank, receive)) {
    return true;
  }
  read_new_slots(key, catalog, Reach::first_gap);
  return fetch_best(take_trusted(key, catalog, trust), rank, receive);
}

std::vector<TeamRecord> TeamStore::records(const Digest& key, Trust& trust) {
  Catalog catalog = read_all(key);
  return take_trusted(key, catalog, trust);
}

std::set<std::string> TeamStore::read_list(const std::string& name) {
  return items_in(read_all(list_record(name).key));
}

// Each adds a record with all the items that it has seen, and removes only those records that it
// has seen. So no item is lost when several do so at once.
void TeamStore::amend_list(const std::string& name, const Words& added, const Words& removed,
                           const SigningKey& signing_key) {
  const Catalog seen = read_all(list_record(name).key);
  const std::set<std::string> before = items_in(seen);
  std::set<std::string> items = before;
  items.insert(added.begin(), added.end());
  std::ranges::for_each(removed, [&](const std::string& item) { items.erase(item); });
  if (items == before) {
    return;
  }
  const Record list = list_record(name, items);
  const auto is_replaced = [&](const Record& record) {
    return record != list &&
           std::ranges::count(seen.records, encode_record(record), &SignedRecord::body) > 0;
  };
  remove(list.key, is_replaced, {SignedRecord::sign(list, signing_key)});
}

TeamStore::Publication TeamStore::publish(const Record& record, const Spool& compressed,
                                          const SigningKey& signing_key, Trust& trust) {
  const Digest& key = record.key;
  Catalog catalog = read_index(key);
  const bool is_index_stale = read_new_slots(key, catalog, Reach::first_gap);
  Catalog copy = catalog;
  take_trusted(key, copy, trust);
  if (m_withdrawn.contains(record.id().hex())) {
    return Publication::withdrawn;
  }
  const bool has_sent_artifact = publish_artifact(record, compressed);
  if (record.kind == k_wheel_kind) {
    amend_list(wheels_list(record.op), {key.hex()}, {}, signing_key);
  }
  const std::uint64_t first_slot = catalog.next_slot;
  const bool has_won = claim_slot(key, catalog, SignedRecord::sign(record, signing_key));
  if (is_index_stale || catalog.next_slot != first_slot) {
    write_index(key, catalog, {});
  }
  return has_sent_artifact || has_won ? Publication::written : Publication::was_there;
}

std::optional<std::set<Digest>> TeamStore::keys() {
  const std::optional<Words> names = m_objects->list("v1/keys");
  if (!names) {
    return std::nullopt;
  }
  std::set<Digest> found;
  for (const std::string& name : *names) {
    if (const auto key = key_named(name)) {
      found.insert(*key);
    }
  }
  return found;
}

std::vector<TeamRecord> TeamStore::survey(const Digest& key) {
  const Catalog all = read_all(key);
  std::map<std::string, std::time_t> times;  // By signature.
  for (std::uint64_t slot = 0; slot < all.next_slot && !all.records.empty(); ++slot) {
    const Catalog content = read_catalog(slot_name(key, slot)).value_or(Catalog{});
    for (const SignedRecord& entry : content.records) {
      times[entry.signature.value] = content.modified;
    }
  }
  std::vector<TeamRecord> found;
  for (const SignedRecord& entry : all.records) {
    if (const auto record = open_as_anyones(entry);
        record && record->key == key && record->kind != "list") {
      const auto time = times.try_emplace(entry.signature.value, all.modified).first;
      found.push_back({record, entry.signature, time->second});
    }
  }
  return found;
}

// A slot is emptied and not deleted, since readers stop at the first one that is absent.
void TeamStore::remove(const Digest& key, const Choose& is_chosen,
                       const std::vector<SignedRecord>& replacements) {
  Catalog catalog = read_all(key);
  for (const SignedRecord& replacement : replacements) {
    claim_slot(key, catalog, replacement);
  }
  for (std::uint64_t slot = 0; slot < catalog.next_slot; ++slot) {
    if (auto content = read_catalog(slot_name(key, slot));
        content && drop_chosen(*content, is_chosen)) {
      m_objects->replace(slot_name(key, slot), Catalog{}.encode());
    }
  }
  write_index(key, catalog, is_chosen);
  drop_chosen(catalog, is_chosen);
  if (catalog.records.empty() && !m_has_met_newer_catalog && m_objects->remove(index_name(key))) {
    while (catalog.next_slot > 0) {
      m_objects->release(slot_name(key, --catalog.next_slot));
    }
  }
}

bool TeamStore::remove_artifact(const Digest& artifact) {
  return m_objects->remove(blob_name(artifact));
}

// Nothing if it is absent, and an empty catalog if it is damaged or newer.
std::optional<Catalog> TeamStore::read_catalog(const std::string& name) {
  try {
    const Clock::time_point start = Clock::now();
    const auto object = m_objects->get(name, max_compressed_size(k_max_catalog_size));
    m_round_trip = std::min(m_round_trip, Clock::now() - start);
    if (!object) {
      return std::nullopt;
    }
    Catalog catalog = Catalog::decode(object->bytes.text());
    catalog.modified = object->modified;
    return catalog;
  } catch (const BadData& fault) {
    m_has_met_newer_catalog |= dynamic_cast<const NewerFormat*>(&fault) != nullptr;
    m_rejections.push_back(fmt::format("{}: {}", name, fault.what()));
    return Catalog{.is_readable = false};
  }
}

Catalog TeamStore::read_index(const Digest& key) {
  return read_catalog(index_name(key)).value_or(Catalog{});
}

Catalog TeamStore::read_all(const Digest& key) {
  Catalog catalog = read_index(key);
  read_new_slots(key, catalog, Reach::first_gap);
  return catalog;
}

// Returns whether there were any records.
bool TeamStore::read_new_slots(const Digest& key, Catalog& catalog, Reach reach) {
  bool has_found = false;
  int useless = 0;
  const auto absorb = [&](std::uint64_t slot) {
    std::optional<Catalog> content = read_catalog(slot_name(key, slot));
    useless = content && content->is_readable ? 0 : useless + 1;
    if (content && !content->records.empty()) {
      catalog.add(std::move(content->records.front()));
      has_found = true;
    }
    return content.has_value();
  };
  if (reach == Reach::past_gaps) {
    std::erase_if(catalog.holes, absorb);
  }
  for (useless = 0; useless < k_max_useless_slots_in_a_row;) {
    if (absorb(catalog.next_slot)) {
      ++catalog.next_slot;
    } else if (reach == Reach::past_gaps &&
               m_objects->is_taken(slot_name(key, catalog.next_slot))) {
      catalog.skip_slot();
    } else {
      return has_found;
    }
  }
  fail<RemoteFault>("it serves something other than opkiln's records (is the URL right?)");
}

// Newest first, less what is withdrawn. Leaves the catalog with no records.
std::vector<TeamRecord> TeamStore::take_trusted(const Digest& key, Catalog& catalog, Trust& trust) {
  if (std::exchange(m_withdrawn_key, key) != key) {
    m_withdrawn.clear();
  }
  std::vector<TeamRecord> trusted;
  for (; !catalog.records.empty(); catalog.records.pop_back()) {
    const SignedRecord& entry = catalog.records.back();
    try {
      auto record = std::make_shared<Record>(entry.open(trust));
      if (record->key != key) {
        fail<BadData>("a record belongs to another key");
      }
      if (is_withdrawal(*record)) {
        m_withdrawn.insert(record->inputs);
      } else {
        trusted.push_back({std::move(record), entry.signature});
      }
    } catch (const BadData& fault) {
      m_rejections.emplace_back(fault.what());
    }
  }
  std::erase_if(trusted, [&](const TeamRecord& each) {
    return !m_withdrawn.empty() && m_withdrawn.contains(each.record->id().hex());
  });
  return trusted;
}

bool TeamStore::fetch_best(std::vector<TeamRecord> candidates, const Rank& rank,
                           const Receive& receive) {
  std::set<Digest> tried;
  for (const TeamRecord& candidate : in_rank_order(std::move(candidates), rank)) {
    if (!tried.insert(candidate.record->artifact).second) {
      continue;
    }
    const std::string name = blob_name(candidate.record->artifact);
    try {
      if (const std::optional<StoredObject> blob = download(*candidate.record)) {
        receive(candidate, blob->bytes);
        return true;
      }
      m_rejections.push_back(name + ": it is missing");
    } catch (const BadData& fault) {
      m_rejections.push_back(fmt::format("{}: {}", name, fault.what()));
    }
  }
  return false;
}

std::optional<StoredObject> TeamStore::download(const Record& record) {
  return m_objects->get(blob_name(record.artifact), max_compressed_size(record.artifact_size),
                        Spool::spilling_into(m_spool_dir));
}

bool TeamStore::publish_artifact(const Record& record, const Spool& compressed) {
  try {
    if (const std::optional<StoredObject> blob = download(record)) {
      decompress_checked([&](const Sink& sink) { blob->bytes.pour_into(sink); },
                         record.artifact_size, record.artifact);
      return false;
    }
    m_objects->put(blob_name(record.artifact), compressed);
  } catch (const BadData&) {
    m_objects->replace(blob_name(record.artifact), compressed);
  }
  return true;
}

// False if the entry is there already. Two claims on one slot can both fail, so a slot that another
// is claiming is left alone. Only if it is still empty after a pause is it claimed, or passed over.
bool TeamStore::claim_slot(const Digest& key, Catalog& catalog, const SignedRecord& entry) {
  std::optional<std::uint64_t> awaited;
  for (int spread = k_first_back_off_spread; !lists(catalog, entry);
       read_new_slots(key, catalog, Reach::first_gap)) {
    const std::string slot = slot_name(key, catalog.next_slot);
    const bool is_overdue = awaited == catalog.next_slot;
    if ((is_overdue || !m_objects->is_contested(slot)) &&
        m_objects->claim(slot, Catalog{.records = {entry}}.encode())) {
      ++catalog.next_slot;
      catalog.add(entry);
      return true;
    }
    if (is_overdue) {
      catalog.skip_slot();
      continue;
    }
    awaited = catalog.next_slot;
    const Clock::duration trip = std::min<Clock::duration>(m_round_trip, std::chrono::seconds(1));
    const auto width = std::min<Clock::duration>(spread * trip, k_longest_back_off_spread);
    m_retry_policy.pause(random_time(k_least_back_off * trip, k_least_back_off * trip + width));
    spread = std::min(2 * spread, 8 * k_first_back_off_spread);
    if (Catalog newer = read_index(key); newer.next_slot > catalog.next_slot) {
      catalog = std::move(newer);
    }
  }
  return false;
}

// Our index would leave out what a newer opkiln published. Readers still find our slot.
void TeamStore::write_index(const Digest& key, Catalog& catalog, const Choose& is_left_out) {
  for (bool is_stale = m_objects->needs_index(); is_stale && !m_has_met_newer_catalog;
       is_stale = read_new_slots(key, catalog, Reach::past_gaps)) {
    drop_chosen(catalog, is_left_out);
    m_objects->replace(index_name(key), catalog.encode());
  }
}

}  // namespace opkiln::cache
