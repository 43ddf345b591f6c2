#include "cache/team/catalog.hpp"

#include "cache/compression.hpp"
#include "cache/limits.hpp"

namespace opkiln::cache {
namespace {

constexpr std::string_view k_catalog_header = "opkiln catalog 1\n";
constexpr std::size_t k_max_catalog_overhead = 1 << 20;

std::size_t size_of(const SignedRecord& record) {
  return record.signature.signer.size() + record.signature.value.size() + record.body.size();
}

bool holds_withdrawal(const SignedRecord& entry) try {
  return decode_record(entry.body).kind == "withdrawal";
} catch (const BadData&) {
  return false;
}

}  // namespace

void Catalog::add(SignedRecord record) {
  records.push_back(std::move(record));
  std::size_t size = k_max_catalog_overhead;
  for (const SignedRecord& each : records) {
    size += size_of(each);
  }
  while (records.size() > k_max_records_per_key || size > k_max_catalog_size) {
    // Dropping a withdrawal would lift it.
    const auto other = std::find_if_not(records.begin(), records.end() - 1, holds_withdrawal);
    const auto dropped = other == records.end() - 1 ? records.begin() : other;
    size -= size_of(*dropped);
    records.erase(dropped);
  }
}

void Catalog::skip_slot() {
  holes.insert(next_slot++);
  if (holes.size() > k_max_holes) {
    holes.erase(holes.begin());
  }
}

std::string Catalog::encode() const {
  Encoder encoder(k_catalog_header);
  encoder.number(next_slot).number(holes.size());
  for (const std::uint64_t hole : holes) {
    encoder.number(hole);
  }
  encoder.number(records.size());
  for (const SignedRecord& record : records) {
    record.encode(encoder);
  }
  return compress(encoder.take());
}

Catalog Catalog::decode(std::string_view compressed) {
  const std::string bytes = decompress(compressed, k_max_catalog_size);
  Decoder decoder(bytes, k_catalog_header);
  Catalog catalog{.next_slot = decoder.number()};
  for (std::uint64_t left = decoder.number(k_max_holes); left > 0; --left) {
    catalog.holes.insert(decoder.number());
  }
  for (std::uint64_t left = decoder.number(k_max_records_per_key); left > 0; --left) {
    catalog.records.push_back(SignedRecord::decode(decoder));
  }
  decoder.expect_end();
  return catalog;
}

}  // namespace opkiln::cache
