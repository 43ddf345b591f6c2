#include "cache/bundle_file.hpp"

#include <fcntl.h>

#include "cache/compression.hpp"
#include "cache/limits.hpp"

namespace opkiln::cache {
namespace {

constexpr std::string_view k_bundle_header = "opkiln bundle 1\n";
constexpr std::size_t k_max_signed_record_size = k_max_record_size + 1024;
constexpr std::uint64_t k_bundle_piece_size = 1 << 20;

void check_bundle_size(std::uint64_t size) {
  if (size > k_max_bundle_size) {
    fail<BadData>(
        "the bundle is over the limit of {} GiB. Export fewer names to each of several bundles",
        k_max_bundle_size >> 30);
  }
}

}  // namespace

BundleWriter::BundleWriter(const std::string& path) : m_file(path, 0666) { write(k_bundle_header); }

void BundleWriter::add(const SignedRecord& record, const Spool& compressed) {
  Encoder encoder;
  record.encode(encoder);
  write_string(encoder.take());
  write_string(compressed);
  ++m_count;
}

void BundleWriter::finish() {
  write(Encoder().string("").number(m_count).take());
  m_file.replace();
}

void BundleWriter::write(std::string_view bytes) {
  check_bundle_size(m_size += bytes.size());
  m_file.write(bytes);
}

void BundleWriter::write_string(const Spool& bytes) {
  write(Encoder().number(bytes.size()).take());
  bytes.pour_into([&](std::string_view piece) { write(piece); });
}

BundleReader::BundleReader(const std::string& path, Trust& trust, std::string spool_dir)
    : m_file(path, O_RDONLY), m_trust(trust), m_spool_dir(std::move(spool_dir)) {
  check_bundle_size(m_file.size());
  Decoder(read(k_bundle_header.size()), k_bundle_header).expect_end();
}

std::optional<BundleEntry> BundleReader::next() {
  const std::string framed = read_string(k_max_signed_record_size).text();
  if (framed.empty()) {
    if (Decoder(read(k_number_size)).number() != m_count) {
      fail<BadData>("it does not hold the number of records that it states");
    }
    Decoder(read(1)).expect_end();
    return std::nullopt;
  }
  Decoder decoder(framed);
  SignedRecord entry = SignedRecord::decode(decoder);
  decoder.expect_end();
  Record record = entry.open(m_trust);
  Spool compressed = read_string(max_compressed_size(record.artifact_size));
  decompress_checked([&](const Sink& sink) { compressed.pour_into(sink); }, record.artifact_size,
                     record.artifact);
  ++m_count;
  return BundleEntry{std::move(record), std::move(entry.signature), std::move(compressed)};
}

// A pipe shows its size only as it is read.
std::string BundleReader::read(std::size_t size) {
  std::string bytes = m_file.read(size);
  check_bundle_size(m_size += bytes.size());
  return bytes;
}

Spool BundleReader::read_string(std::size_t limit) {
  const std::uint64_t size = Decoder(read(k_number_size)).number(limit);
  Spool bytes = Spool::spilling_into(m_spool_dir);
  while (bytes.size() < size) {
    const std::string piece = read(std::min(k_bundle_piece_size, size - bytes.size()));
    if (piece.empty()) {
      fail<BadData>("it is cut short");
    }
    bytes.append(piece);
  }
  return bytes;
}

}  // namespace opkiln::cache
