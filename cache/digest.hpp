#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

struct evp_md_ctx_st;

namespace opkiln::cache {

// A SHA-256.
struct Digest {
  std::array<std::uint8_t, 32> bytes{};

  static Digest of(std::string_view data);
  static std::optional<Digest> from_hex(std::string_view digits);

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

// For bytes that come in pieces.
class Hasher {
 public:
  Hasher();

  void add(std::string_view piece);
  Digest finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> m_state;
};

// Nothing if `path` is not a readable regular file. It is read again only when its stamp changes.
std::optional<Digest> file_digest(const std::string& path);

}  // namespace opkiln::cache
