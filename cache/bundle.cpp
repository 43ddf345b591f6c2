#include "cache/bundle.hpp"

#include "cache/bundle_file.hpp"
#include "cache/local/store.hpp"
#include "cache/outgoing.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

// Older releases published records that were not redacted, so those need a new signature.
SignedRecord signed_for_export(const Row& row, const Record& record, const Access& access) {
  if (!row.signature.signer.empty() && record == *row.record) {
    return {row.signature, encode_record(record)};
  }
  if (access.signing_key.empty()) {
    fail(
        "a bundle is signed, and there is no key. Make one with `opkiln keygen NAME`, and set "
        "OPKILN_SIGNING_KEY=NAME.key.");
  }
  return SignedRecord::sign(record, SigningKey::read_private(access.signing_key));
}

void make_room(Connection& connection, std::uint64_t max_size, const RowId& oldest_imported) {
  if (max_size != 0 && tables::evict(connection, max_size) != 0 &&
      !tables::has(connection, oldest_imported)) {
    fail<BadData>("it does not fit in OPKILN_MAX_SIZE, which is {} bytes", max_size);
  }
}

}  // namespace

std::uint64_t ExportReport::count() const {
  std::uint64_t total = 0;
  std::ranges::for_each(records, [&](const auto& of_op) { total += of_op.second; });
  return total;
}

ExportReport export_bundle(Store& store, const Access& access, const std::string& path,
                           const IsNamed& is_named) {
  Trust trust(access);
  BundleWriter writer(path);
  ExportReport report;
  store.for_each_row([&](const Row& row) {
    const Record& record = *row.record;
    if (record.kind == "pch" || (is_named && !is_named(record))) {
      return;
    }
    const bool is_wheel = record.kind == k_wheel_kind;
    std::optional<Outgoing> outgoing;
    std::string objection;
    if (!trust.accepts_stored(row.signature)) {
      objection = "its signer is not in OPKILN_TRUSTED_KEYS";
    } else if (record.is_withheld && !(is_wheel && is_named)) {
      objection = is_wheel ? "it is a private wheel, which goes in only if it is named"
                           : "it is for this machine alone";
    } else {
      outgoing = prepare_to_share(store, row);
      objection = outgoing ? outgoing->objection : "it is damaged";
    }
    if (objection.empty()) {
      writer.add(signed_for_export(row, outgoing->record, access), outgoing->compressed);
      ++report.records[record.op];
    } else {
      report.left_out.push_back(Upload::of(record).label + ": " + objection);
    }
  });
  if (writer.count() == 0) {
    fail("the cache in {} holds nothing to export{}", store.database().directory(),
         report.left_out.empty() ? ". Fill it with `opkiln prewarm`."
                                 : ". Left out: " + report.left_out[0] + ".");
  }
  writer.finish();
  return report;
}

std::uint64_t import_bundle(Store& store, const Access& access, const std::string& path) try {
  Trust trust(access);
  const std::string& folder = store.database().directory();
  std::optional<BundleReader> reader(std::in_place, path, trust, folder);
  store.write([&](Connection& connection) {
    if (reader->count() != 0) {
      reader.emplace(path, trust, folder);  // The database proved damaged part way.
    }
    std::optional<RowId> first;
    while (std::optional<BundleEntry> entry = reader->next()) {
      NewRow added(entry->record, std::move(entry->compressed), entry->signature, true);
      first = first.value_or(tables::insert(connection, added));
      make_room(connection, access.max_size, *first);
    }
  });
  store.flush();
  return reader->count();
} catch (const BadData& fault) {
  fail("cannot import {}: {}. Nothing was imported.", path, fault.what());
}

}  // namespace opkiln::cache
