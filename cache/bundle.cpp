#include "cache/bundle.hpp"

#include "cache/bundle_file.hpp"
#include "cache/local/store.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

SignedRecord signed_for_export(const Row& row, const Access& access) {
  if (!row.signature.signer.empty()) {
    return {row.signature, encode_record(*row.record)};
  }
  if (access.signing_key.empty()) {
    fail(
        "a bundle is signed, and there is no key. Make one with `opkiln keygen NAME`, and set "
        "OPKILN_SIGNING_KEY=NAME.key.");
  }
  return SignedRecord::sign(*row.record, SigningKey::read_private(access.signing_key));
}

void make_room(Connection& connection, std::uint64_t max_size, const RowId& oldest_imported) {
  if (max_size != 0 && tables::evict(connection, max_size) != 0 &&
      !tables::has(connection, oldest_imported)) {
    fail<BadData>("it does not fit in OPKILN_MAX_SIZE, which is {} bytes", max_size);
  }
}

}  // namespace

std::uint64_t export_bundle(Store& store, const Access& access, const std::string& path) {
  Trust trust(access);
  BundleWriter writer(path);
  store.for_each_row([&](const Row& row) {
    if (!row.record->is_shareable() || !trust.accepts_stored(row.signature)) {
      return;
    }
    if (const std::optional<std::string> artifact = store.artifact(row)) {
      writer.add(signed_for_export(row, access), *artifact);
    }
  });
  if (writer.count() == 0) {
    fail("the store in {} holds nothing to export. Fill it with `opkiln prewarm`.",
         store.database().directory());
  }
  writer.finish();
  return writer.count();
}

std::uint64_t import_bundle(Store& store, const Access& access, const std::string& path) try {
  Trust trust(access);
  std::optional<BundleReader> reader(std::in_place, path, trust);
  store.write([&](Connection& connection) {
    if (reader->count() != 0) {
      reader.emplace(path, trust);  // The database proved damaged part way.
    }
    std::optional<RowId> first;
    while (std::optional<BundleEntry> entry = reader->next()) {
      const NewRow added(entry->record, std::move(entry->compressed), entry->signature, true);
      first = first.value_or(added.row.id);
      tables::insert(connection, added);
      make_room(connection, access.max_size, *first);
    }
  });
  store.flush();
  return reader->count();
} catch (const BadData& fault) {
  fail("cannot import {}: {}. Nothing was imported.", path, fault.what());
}

}  // namespace opkiln::cache
