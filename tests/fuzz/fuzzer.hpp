#pragma once

#include <source_location>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::fuzz {

using Seeds = std::vector<std::string>;

struct Fuzzer {
  std::string_view name;
  // Valid inputs, from the product's encoders.
  Seeds (*seeds)();
  // Refuses an input by throwing BadData or Error. Any other exception is a finding.
  void (*decode)(std::string_view input);
};

extern const Fuzzer k_message_fuzzer;
extern const Fuzzer k_part_fuzzer;
extern const Fuzzer k_record_fuzzer;
extern const Fuzzer k_signed_record_fuzzer;
extern const Fuzzer k_catalog_fuzzer;
extern const Fuzzer k_bundle_fuzzer;
extern const Fuzzer k_arch_fuzzer;

void require(bool holds, std::source_location place = std::source_location::current());

// For decoding what we have just encoded, where a refusal is a finding too.
template <class Decode>
auto must_accept(const Decode& decode) noexcept {
  return decode();
}

}  // namespace opkiln::fuzz
