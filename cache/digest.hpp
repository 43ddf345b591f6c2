#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace opkiln::cache {

// A SHA-256.
struct Digest {
  std::array<std::uint8_t, 32> bytes{};

  static Digest of(std::string_view data);
  // Throws std::system_error if the file cannot be read.
  static Digest of_file(const std::string& path);

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

}  // namespace opkiln::cache
