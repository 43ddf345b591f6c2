#include "cache/digest.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <openssl/evp.h>

#include <memory>

#include "cache/file.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_digest_block_size = 32 << 10;

// Fetched once: OpenSSL 3 otherwise looks the algorithm up on every use.
const EVP_MD* sha256() {
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return algorithm;
}

}  // namespace

Digest Digest::of(std::string_view data) {
  Digest digest;
  EVP_Digest(data.data(), data.size(), digest.bytes.data(), nullptr, sha256(), nullptr);
  return digest;
}

Digest Digest::of_file(const std::string& path) {
  File file(path, O_RDONLY);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(hash.get(), sha256(), nullptr);
  for (std::string block; !(block = file.read(k_digest_block_size)).empty();) {
    EVP_DigestUpdate(hash.get(), block.data(), block.size());
  }
  Digest digest;
  EVP_DigestFinal_ex(hash.get(), digest.bytes.data(), nullptr);
  return digest;
}

std::string Digest::hex() const {
  std::string text;
  for (const std::uint8_t byte : bytes) {
    text += fmt::format("{:02x}", byte);
  }
  return text;
}

}  // namespace opkiln::cache
