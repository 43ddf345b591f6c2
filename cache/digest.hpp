#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace opkiln::cache {

// A SHA-256.
struct Digest {
  std::array<std::uint8_t, 32> bytes{};

  static Digest of(std::string_view data);

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

// Nothing if `path` is not a readable regular file. It is read again only when its stamp changes.
std::optional<Digest> file_digest(const std::string& path);

}  // namespace opkiln::cache
