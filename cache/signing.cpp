#include "cache/signing.hpp"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <unistd.h>

#include <system_error>

#include "base/bounded_cache.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "cache/encoding.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_public_key_size = 32;
constexpr std::size_t k_signature_size = 64;
constexpr std::size_t k_max_key_file_size = 1 << 20;

template <class Object, auto release>
using Owned = std::unique_ptr<Object, decltype([](Object* object) { release(object); })>;
using Bio = Owned<BIO, BIO_free>;
using SigningContext = Owned<EVP_MD_CTX, EVP_MD_CTX_free>;

const unsigned char* unsigned_data(const std::string& bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

unsigned char* unsigned_data(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

std::string signed_message(const Digest& body) {
  return Encoder("opkiln signature 1\n").digest(body).take();
}

std::string read_key_file(const std::string& path) {
  try {
    return File(path, O_RDONLY | O_NONBLOCK).read(k_max_key_file_size);
  } catch (const std::system_error& error) {
    fail("cannot read the key {}", error.what());
  }
}

EVP_PKEY* parse_key(const std::string& block, bool is_private) {
  const Bio text(BIO_new_mem_buf(block.data(), static_cast<int>(block.size())));
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  const auto parse = is_private ? PEM_read_bio_PrivateKey : PEM_read_bio_PUBKEY;
  EVP_PKEY* key = parse(text.get(), nullptr, no_passphrase, nullptr);
  ERR_clear_error();
  if (key != nullptr && EVP_PKEY_get_id(key) != EVP_PKEY_ED25519) {
    EVP_PKEY_free(key);
    return nullptr;
  }
  return key;
}

// One for each key, even where a file that lacked its last newline was joined to the next.
Words pem_blocks(std::string text) {
  replace_all(text, "-----BEGIN", std::string_view("\n\0-----BEGIN", 12));
  Words blocks = split(text, std::string_view("\0", 1));
  std::erase_if(blocks, [](const std::string& block) { return !contains(block, "-----"); });
  return blocks;
}

void write_key_file(const std::string& path, mode_t mode, const Bio& text) {
  char* data = nullptr;
  const std::size_t size = BIO_get_mem_data(text.get(), &data);
  File(path, O_WRONLY | O_CREAT | O_EXCL, mode).write({data, size});
}

}  // namespace

bool Signature::covers(const Digest& body) const {
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, nullptr, unsigned_data(signer), signer.size()));
  const SigningContext context(EVP_MD_CTX_new());
  const std::string message = signed_message(body);
  const bool valid =
      key && EVP_DigestVerifyInit(context.get(), nullptr, nullptr, nullptr, key.get()) == 1 &&
      EVP_DigestVerify(context.get(), unsigned_data(value), value.size(), unsigned_data(message),
                       message.size()) == 1;
  ERR_clear_error();
  return valid;
}

std::string key_id(const std::string& public_key) {
  return Digest::of(public_key).hex().substr(0, 16);
}

SigningKey::SigningKey(EVP_PKEY* owned)
    : m_key(owned, EVP_PKEY_free), m_public_key(k_public_key_size, '\0') {
  std::size_t size = m_public_key.size();
  if (!m_key || EVP_PKEY_get_raw_public_key(owned, unsigned_data(m_public_key), &size) != 1) {
    fail("OpenSSL cannot use Ed25519 keys here");
  }
}

SigningKey SigningKey::read_private(const std::string& path) {
  return read(path, true, {}).front();
}

std::vector<SigningKey> SigningKey::read_public(const std::string& path, const Report& on_bad_key) {
  return read(path, false, on_bad_key);
}

std::vector<SigningKey> SigningKey::read(const std::string& path, bool is_private,
                                         const Report& on_bad_key) {
  // Parsing takes OpenSSL several times as long as a whole hit.
  static BoundedCache<std::pair<Digest, bool>, SigningKey> parsed(1024);

  std::vector<SigningKey> keys;
  Words bad;
  for (const std::string& block : pem_blocks(read_key_file(path))) {
    const std::pair identity(Digest::of(block), is_private);
    if (const auto known = parsed.find(identity)) {
      keys.push_back(*known);
    } else if (EVP_PKEY* const key = parse_key(block, is_private)) {
      parsed.put(identity, keys.emplace_back(SigningKey(key)));
    } else {
      bad.push_back(std::to_string(keys.size() + bad.size() + 1));
    }
  }
  if (keys.empty()) {
    fail("{} is not an Ed25519 {} key, like the {} file of `opkiln keygen NAME`", path,
         is_private ? "private" : "public", is_private ? "NAME.key" : "NAME.pub");
  }
  if (!bad.empty() && on_bad_key) {
    on_bad_key(fmt::format("key {} in {} is damaged, or is not an Ed25519 public key",
                           join(bad, " and "), path));
  }
  return keys;
}

SigningKey SigningKey::generate(const std::string& name) {
  for (const std::string& path : {name + ".key", name + ".pub"}) {
    if (access(path.c_str(), F_OK) == 0) {
      fail("{} exists, and a key is never overwritten. Choose another name.", path);
    }
  }
  SigningKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  const Bio secret(BIO_new(BIO_s_mem()));
  const Bio shared(BIO_new(BIO_s_mem()));
  PEM_write_bio_PrivateKey(secret.get(), key.m_key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  PEM_write_bio_PUBKEY(shared.get(), key.m_key.get());
  write_key_file(name + ".key", 0600, secret);
  write_key_file(name + ".pub", 0644, shared);
  return key;
}

Signature SigningKey::sign(const Digest& body) const {
  Signature signature{m_public_key, std::string(k_signature_size, '\0')};
  std::size_t size = signature.value.size();
  const SigningContext context(EVP_MD_CTX_new());
  const std::string message = signed_message(body);
  if (EVP_DigestSignInit(context.get(), nullptr, nullptr, nullptr, m_key.get()) != 1 ||
      EVP_DigestSign(context.get(), unsigned_data(signature.value), &size, unsigned_data(message),
                     message.size()) != 1) {
    fail("OpenSSL cannot sign with key {}", key_id(m_public_key));
  }
  return signature;
}

}  // namespace opkiln::cache
