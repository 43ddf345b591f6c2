#include "cache/bundle.hpp"

#include <fcntl.h>

#include <utility>

#include "cache/compression.hpp"
#include "cache/file.hpp"
#include "cache/limits.hpp"
#include "cache/local/store.hpp"
#include "cache/signed_record.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::string_view k_bundle_header = "opkiln bundle 1\n";
constexpr std::size_t k_max_signed_record_size = k_max_record_size + 1024;

SignedRecord signed_for_export(const Row& row, const Access& access) {
  if (!row.signature.signer.empty()) {
    return {row.signature, encode_record(*row.record)};
  }
  if (access.signing_key.empty()) {
    fail(
        "a bundle is signed, and there is no key. Make one with `opkiln keygen NAME`, and set "
        "OPKILN_SIGNING_KEY=NAME.key.");
  }
  return SignedRecord::sign(*row.record, Key::read_private(access.signing_key));
}

// Holds one record and its artifact in memory at a time.
class BundleReader {
 public:
  BundleReader(const std::string& path, Trust& trust) : m_file(path, O_RDONLY), m_trust(trust) {
    if (m_file.size() > k_max_bundle_size) {
      fail<BadData>("it is over the limit of {} bytes", k_max_bundle_size);
    }
    Decoder(m_file.read(k_bundle_header.size()), k_bundle_header).expect_end();
  }

  std::optional<NewRow> next() {
    const std::string framed = read_string(k_max_signed_record_size);
    if (framed.empty()) {
      if (Decoder(m_file.read(k_number_size)).number() != m_count) {
        fail<BadData>("it does not hold the number of records that it states");
      }
      Decoder(m_file.read(1)).expect_end();
      return std::nullopt;
    }
    Decoder decoder(framed);
    const SignedRecord entry = SignedRecord::decode(decoder);
    decoder.expect_end();
    const Record record = entry.open(m_trust);
    std::string artifact = read_string(max_compressed_size(record.artifact_size));
    decompress_checked(artifact, record.artifact_size, record.artifact);
    ++m_count;
    return NewRow(record, std::move(artifact), entry.signature, true);
  }

 private:
  std::string read_string(std::size_t limit) {
    const std::uint64_t size = Decoder(m_file.read(k_number_size)).number(limit);
    std::string bytes = m_file.read(size);
    if (bytes.size() != size) {
      fail<BadData>("it is cut short");
    }
    return bytes;
  }

  File m_file;
  Trust& m_trust;
  std::uint64_t m_count = 0;
};

void make_room(Connection& connection, std::uint64_t max_size, const RowId& oldest_imported) {
  if (max_size != 0 && tables::evict(connection, max_size) != 0 &&
      !tables::has(connection, oldest_imported)) {
    fail<BadData>("it does not fit in OPKILN_MAX_SIZE, which is {} bytes", max_size);
  }
}

}  // namespace

std::uint64_t export_bundle(Store& store, const Access& access, const std::string& path) {
  Trust trust(access);
  PendingFile file(path, 0666);
  std::uint64_t size = 0;
  const auto append = [&](std::string_view bytes) {
    size += bytes.size();
    if (size > k_max_bundle_size) {
      fail("the bundle would be over the limit of {} bytes. Export a smaller store.",
           k_max_bundle_size);
    }
    file.write(bytes);
  };
  append(k_bundle_header);
  std::uint64_t count = 0;
  store.for_each_row([&](const Row& row) {
    if (!row.record->is_shareable() || !trust.accepts_stored(row.signature)) {
      return;
    }
    if (const std::optional<std::string> artifact = store.artifact(row)) {
      Encoder entry;
      signed_for_export(row, access).encode(entry);
      append(Encoder().string(entry.take()).string(compress(*artifact)).take());
      ++count;
    }
  });
  if (count == 0) {
    fail("the store in {} holds nothing to export. Fill it with `opkiln prewarm`.",
         store.database().directory());
  }
  append(Encoder().string("").number(count).take());
  file.replace();
  return count;
}

std::uint64_t import_bundle(Store& store, const Access& access, const std::string& path) {
  Trust trust(access);
  std::uint64_t count = 0;
  try {
    std::optional<BundleReader> reader(std::in_place, path, trust);
    store.write([&](Connection& connection) {
      if (std::exchange(count, 0) != 0) {
        reader.emplace(path, trust);  // The database proved damaged part way.
      }
      std::optional<RowId> first;
      while (const std::optional<NewRow> added = reader->next()) {
        ++count;
        first = first.value_or(added->row.id);
        tables::insert(connection, *added);
        make_room(connection, access.max_size, *first);
      }
    });
  } catch (const BadData& fault) {
    fail("cannot import {}: {}. Nothing was imported.", path, fault.what());
  }
  store.flush();
  return count;
}

}  // namespace opkiln::cache
