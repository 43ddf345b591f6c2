// What comes from other machines: records, signed records, catalogs and bundles.
#include <sys/mman.h>

#include "base/descriptor.hpp"
#include "cache/bundle_file.hpp"
#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/team/catalog.hpp"
#include "cache/trust.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/inputs/inputs.hpp"
#include "tests/fuzz/fuzzer.hpp"

namespace opkiln::fuzz {
namespace {

using cache::Catalog;
using cache::Digest;
using cache::Record;
using cache::SignedRecord;

class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : m_file(memfd_create("fuzz", MFD_CLOEXEC)) {
    require(write(m_file.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  }
  std::string path() const { return fmt::format("/proc/self/fd/{}", m_file.get()); }

 private:
  Descriptor m_file;
};

// The key is all zeros, so that an input that was kept is still trusted in the next run.
struct Signer {
  MemoryFile file{fmt::format("-----BEGIN {0}-----\nMC4CAQAwBQYDK2VwBCIEI{1}\n-----END {0}-----\n",
                              "PRIVATE KEY", std::string(43, 'A'))};
  cache::Access access{.signing_key = file.path()};
  cache::SigningKey key = cache::SigningKey::read_private(file.path());
  cache::Trust trust{access};

  static Signer& instance() {
    static Signer signer;
    return signer;
  }
};

constexpr std::string_view k_artifact = "an artifact, an artifact, an artifact, an artifact";

Record sample_record() {
  const std::vector<daemon::Input> inputs{{{1, "a.h"}, daemon::Input::file, Digest::of("a")},
                                          {{2, "b.h"}, daemon::Input::missing}};
  return {.key = Digest::of("key"),
          .artifact = Digest::of(k_artifact),
          .artifact_size = k_artifact.size(),
          .requirements = {"x86_64", {"avx", "avx2"}, "sm_90", 12040, 2036},
          .op = "op",
          .kind = "host",
          .target = "x86-64-v3",
          .compile_ms = 70,
          .inputs = encode_inputs(inputs)};
}

SignedRecord signed_sample() { return SignedRecord::sign(sample_record(), Signer::instance().key); }

std::string bytes_of_signed(const SignedRecord& record) {
  cache::Encoder encoder;
  record.encode(encoder);
  return encoder.take();
}

// Exports sign a record anew from its decoded form, so it must have one spelling only.
void decode_plain_record(std::string_view input) {
  const Record record = cache::decode_record(input);
  require(encode_record(record) == input);
  require(record.inputs.starts_with(encode_inputs(daemon::decode_inputs(record.inputs))));
}

void decode_signed_record(std::string_view input) {
  cache::Decoder decoder(input);
  const SignedRecord record = SignedRecord::decode(decoder);
  decoder.expect_end();
  require(bytes_of_signed(record) == input);
  require(record.open(Signer::instance().trust) == sample_record());
}

// Few changes to a frame leave it whole, so an input that is no frame is compressed first.
void decode_catalog(std::string_view input) {
  const bool is_frame = input.starts_with("\x28\xb5\x2f\xfd");
  Catalog catalog = Catalog::decode(is_frame ? std::string(input) : cache::compress(input));
  catalog.add({.body = "one more"});
  catalog.skip_slot();
  const std::string ours = catalog.encode();
  require(must_accept([&] { return Catalog::decode(ours); }).encode() == ours);
}

Seeds catalog_seeds() {
  const std::string index = Catalog{4, {1, 2}, {signed_sample(), signed_sample()}}.encode();
  return {Catalog{.records = {signed_sample()}}.encode(), index,
          cache::decompress(index, cache::k_max_catalog_size)};
}

void decode_bundle(std::string_view input) {
  const MemoryFile file(input);
  cache::BundleReader reader(file.path(), Signer::instance().trust);
  while (const std::optional<cache::BundleEntry> entry = reader.next()) {
    require(entry->record == sample_record());
    require(must_accept([&] { return cache::decompress(entry->compressed.text(), 100); }) ==
            k_artifact);
  }
}

Seeds bundle_seeds() {
  const daemon::ScratchDir folder(client::Caller{});
  Seeds seeds;
  for (const int entries : {0, 1, 2}) {
    cache::BundleWriter writer(folder / "bundle");
    for (int entry = 0; entry < entries; ++entry) {
      writer.add(signed_sample(), cache::compress(k_artifact));
    }
    writer.finish();
    seeds.push_back(client::read_output(folder / "bundle"));
  }
  return seeds;
}

}  // namespace

const Fuzzer k_record_fuzzer{
    "record", [] { return Seeds{encode_record(sample_record()), cache::encode_record({})}; },
    decode_plain_record};
const Fuzzer k_signed_record_fuzzer{
    "signed_record", [] { return Seeds{bytes_of_signed(signed_sample())}; }, decode_signed_record};
const Fuzzer k_catalog_fuzzer{"catalog", catalog_seeds, decode_catalog};
const Fuzzer k_bundle_fuzzer{"bundle", bundle_seeds, decode_bundle};

}  // namespace opkiln::fuzz
