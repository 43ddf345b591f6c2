// The parts of every stored format. A number is 8 bytes, little-endian; a digest is its 32 bytes;
// a string is its length as a number, then its bytes. A header is a line like "opkiln record 1".
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

inline constexpr std::size_t k_number_size = 8;

inline std::string_view bytes_of(const Digest& digest) {
  return {reinterpret_cast<const char*>(digest.bytes.data()), digest.bytes.size()};
}

// Bytes of a later version of their format. They are sound, so they must not be repaired.
struct NewerFormat : BadData {
  using BadData::BadData;
};

class Encoder {
 public:
  explicit Encoder(std::string_view header = {}) : m_bytes(header) {}

  Encoder& number(std::uint64_t value);
  Encoder& digest(const Digest& value);
  Encoder& string(std::string_view value);

  std::string take() { return std::move(m_bytes); }

 private:
  std::string m_bytes;
};

// Throws BadData at the first thing that does not fit, which for a header may be NewerFormat.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes, std::string_view header = {});

  std::uint64_t number(std::uint64_t limit = UINT64_MAX);
  Digest digest();
  std::string_view string();
  void expect_end() const;

 private:
  std::string_view take(std::uint64_t size);

  std::string_view m_rest;
};

}  // namespace opkiln::cache
