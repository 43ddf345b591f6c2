#include "cache/record.hpp"

#include <climits>

#include "cache/encoding.hpp"
#include "cache/limits.hpp"

namespace opkiln::cache {
namespace {

constexpr std::string_view k_record_header = "opkiln record 1\n";
constexpr std::uint64_t k_max_cpu_features = 1024;

void encode_requirements(Encoder& encoder, const Requirements& requirements) {
  encoder.string(requirements.cpu_architecture).number(requirements.cpu_features.size());
  for (const std::string& feature : requirements.cpu_features) {
    encoder.string(feature);
  }
  encoder.string(requirements.gpu_target).number(requirements.min_driver);
  encoder.number(requirements.glibc);
}

Requirements decode_requirements(Decoder& decoder) {
  Requirements requirements;
  requirements.cpu_architecture = decoder.string();
  requirements.cpu_features.resize(decoder.number(k_max_cpu_features));
  for (std::string& feature : requirements.cpu_features) {
    feature = decoder.string();
  }
  requirements.gpu_target = decoder.string();
  requirements.min_driver = static_cast<int>(decoder.number(INT_MAX));
  requirements.glibc = static_cast<int>(decoder.number(INT_MAX));
  return requirements;
}

}  // namespace

Digest Record::id() const {
  Encoder encoder;
  encoder.digest(key).digest(fingerprint).string(target);
  encode_requirements(encoder, requirements);
  return Digest::of(encoder.string(inputs).take());
}

std::string encode_record(const Record& record) {
  Encoder encoder(k_record_header);
  encoder.digest(record.key).digest(record.fingerprint);
  encoder.digest(record.artifact).number(record.artifact_size);
  encode_requirements(encoder, record.requirements);
  encoder.string(record.op).string(record.kind).string(record.variant).string(record.target);
  encoder.string(record.toolchain).number(record.compile_ms);
  return encoder.string(record.signatures).string(record.inputs).string(record.key_parts).take();
}

Record decode_record(std::string_view bytes) {
  Decoder decoder(bytes, k_record_header);
  Record record;
  record.key = decoder.digest();
  record.fingerprint = decoder.digest();
  record.artifact = decoder.digest();
  record.artifact_size = decoder.number(k_max_artifact_size);
  record.requirements = decode_requirements(decoder);
  record.op = decoder.string();
  record.kind = decoder.string();
  record.variant = decoder.string();
  record.target = decoder.string();
  record.toolchain = decoder.string();
  record.compile_ms = decoder.number(INT_MAX);
  record.signatures = decoder.string();
  record.inputs = decoder.string();
  record.key_parts = decoder.string();
  decoder.expect_end();
  return record;
}

}  // namespace opkiln::cache
