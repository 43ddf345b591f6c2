#include "cache/record.hpp"

#include <array>
#include <climits>

#include "cache/encoding.hpp"
#include "cache/limits.hpp"

namespace opkiln::cache {
namespace {

// A signature covers the encoded record, so each is encoded again in its own version.
constexpr std::array<std::string_view, 3> k_record_headers{"opkiln record 1\n", "opkiln record 2\n",
                                                           "opkiln record 3\n"};
constexpr std::uint64_t k_max_listed = 1 << 16;

void encode_words(Encoder& encoder, const Words& words) {
  encoder.number(words.size());
  std::ranges::for_each(words, [&](const std::string& word) { encoder.string(word); });
}

Words decode_words(Decoder& decoder) {
  Words words(decoder.number(k_max_listed));
  std::ranges::generate(words, [&] { return decoder.string(); });
  return words;
}

void encode_requirements(Encoder& encoder, const Requirements& requirements) {
  encode_words(encoder.string(requirements.cpu_architecture), requirements.cpu_features);
  encoder.string(requirements.gpu_target).number(requirements.min_driver);
  encoder.number(requirements.glibc);
}

Requirements decode_requirements(Decoder& decoder) {
  return {std::string(decoder.string()), decode_words(decoder), std::string(decoder.string()),
          static_cast<int>(decoder.number(INT_MAX)), static_cast<int>(decoder.number(INT_MAX))};
}

void encode_later_inputs(Encoder& encoder, const Record& record) {
  encoder.string(record.link_inputs).number(record.link_folders).number(record.preprocessed.size());
  std::ranges::for_each(record.preprocessed, [&](const Digest& text) { encoder.digest(text); });
}

// Version 1 told this only in the label.
Compiler compiler_labelled(const std::string& label) {
  return label.starts_with("embedded")                ? Compiler::embedded
         : label.starts_with("NVRTC")                 ? Compiler::nvrtc
         : label.ends_with(", where NVRTC could not") ? Compiler::nvcc_for_nvrtc
         : label.starts_with("nvcc")                  ? Compiler::nvcc
                                                      : Compiler::system;
}

}  // namespace

std::uint64_t Record::max_artifact_size() const {
  return version < 3 ? k_max_artifact_size_before_version_3 : k_max_artifact_size;
}

Digest Record::id() const {
  Encoder encoder;
  encoder.digest(key).digest(fingerprint).string(target);
  encode_requirements(encoder, requirements);
  encoder.string(inputs);
  if (version > 1) {
    encode_later_inputs(encoder, *this);
  }
  if (kind == k_kernel_set) {
    encoder.string(variant);
  }
  return Digest::of(encoder.take());
}

std::string encode_record(const Record& record) {
  Encoder encoder(k_record_headers.at(record.version - 1));
  encoder.digest(record.key).digest(record.fingerprint);
  encoder.digest(record.artifact).number(record.artifact_size);
  encode_requirements(encoder, record.requirements);
  encoder.string(record.op).string(record.kind).string(record.variant).string(record.target);
  encoder.string(record.toolchain).number(record.compile_ms);
  encoder.string(record.details).string(record.inputs).string(record.key_parts);
  if (record.version > 1) {
    encoder.number(static_cast<std::uint64_t>(record.compiler)).string(record.messages);
    encode_words(encoder, record.requirements.libraries);
    encode_later_inputs(encoder, record);
  }
  if (record.version > 2) {
    encoder.number(record.is_withheld ? 1 : 0);
  }
  return encoder.take();
}

Record decode_record(std::string_view bytes) {
  Record record{.version = bytes.starts_with(k_record_headers[0])   ? 1
                           : bytes.starts_with(k_record_headers[1]) ? 2
                                                                    : 3};
  Decoder decoder(bytes, k_record_headers.at(record.version - 1));
  record.key = decoder.digest();
  record.fingerprint = decoder.digest();
  record.artifact = decoder.digest();
  record.artifact_size = decoder.number(record.max_artifact_size());
  record.requirements = decode_requirements(decoder);
  record.op = decoder.string();
  record.kind = decoder.string();
  record.variant = decoder.string();
  record.target = decoder.string();
  record.toolchain = decoder.string();
  record.compile_ms = decoder.number(INT_MAX);
  record.details = decoder.string();
  record.inputs = decoder.string();
  record.key_parts = decoder.string();
  record.compiler = compiler_labelled(record.toolchain);
  if (record.version > 1) {
    record.compiler = static_cast<Compiler>(decoder.number(UINT8_MAX));
    record.messages = decoder.string();
    record.requirements.libraries = decode_words(decoder);
    record.link_inputs = decoder.string();
    record.link_folders = decoder.number();
    record.preprocessed.resize(decoder.number(k_max_listed));
    std::ranges::generate(record.preprocessed, [&] { return decoder.digest(); });
  }
  record.is_withheld = record.version > 2 && decoder.number(1) != 0;
  decoder.expect_end();
  return record;
}

}  // namespace opkiln::cache
