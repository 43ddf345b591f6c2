#include "cache/digest.hpp"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

namespace opkiln::cache {
namespace {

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
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) {
    throw std::system_error(errno, std::generic_category(), path);
  }
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(hash.get(), sha256(), nullptr);
  std::array<char, 1 << 16> block;
  while (const size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    EVP_DigestUpdate(hash.get(), block.data(), count);
  }
  if (std::ferror(file.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), path);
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
