#include "cache/digest.hpp"

#include <fcntl.h>
#include <openssl/evp.h>

#include <charconv>
#include <system_error>

#include "base/file.hpp"
#include "base/file_stamps.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_digest_block_size = 32 << 10;
constexpr std::string_view k_hex_digits = "0123456789abcdef";

// Fetched once: OpenSSL 3 otherwise looks the algorithm up on every use.
const EVP_MD* sha256() {
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return algorithm;
}

Digest hash_file(const std::string& path) {
  Hasher hasher;
  File(path, O_RDONLY)
      .pour_into([&](std::string_view block) { hasher.add(block); }, k_digest_block_size);
  return hasher.finish();
}

}  // namespace

Hasher::Hasher() : m_state(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(m_state.get(), sha256(), nullptr);
}

void Hasher::add(std::string_view piece) {
  EVP_DigestUpdate(m_state.get(), piece.data(), piece.size());
}

Digest Hasher::finish() {
  Digest digest;
  EVP_DigestFinal_ex(m_state.get(), digest.bytes.data(), nullptr);
  return digest;
}

Digest Digest::of(std::string_view data) {
  Digest digest;
  EVP_Digest(data.data(), data.size(), digest.bytes.data(), nullptr, sha256(), nullptr);
  return digest;
}

std::optional<Digest> Digest::from_hex(std::string_view digits) {
  Digest digest;
  for (std::size_t index = 0; index < digest.bytes.size() && 2 * index + 1 < digits.size();
       ++index) {
    std::from_chars(&digits[2 * index], &digits[2 * index] + 2, digest.bytes[index], 16);
  }
  return digest.hex() == digits ? std::optional(digest) : std::nullopt;
}

std::string Digest::hex() const {
  std::string text;
  for (const std::uint8_t byte : bytes) {
    text += {k_hex_digits[byte >> 4], k_hex_digits[byte & 15]};
  }
  return text;
}

std::optional<Digest> file_digest(const std::string& path) try {
  // Not by path, so that a tree that is reached by another one is not read again.
  static BoundedCache<FileStamp, Digest> known(100'000);
  const auto stamp = file_stamp(path);
  if (const auto digest = stamp ? known.find(*stamp) : std::nullopt; digest || !stamp) {
    return digest;
  }
  const bool is_settled = has_settled(*stamp, file_clock_ns()) && !is_open_for_writing(path);
  const Digest digest = hash_file(path);
  if (is_settled && file_stamp(path) == stamp) {
    known.put(*stamp, digest);
  }
  return digest;
} catch (const std::system_error&) {
  return std::nullopt;
}

}  // namespace opkiln::cache
