// Ed25519 keys in OpenSSL's PEM files, and signatures over records.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "cache/digest.hpp"

struct evp_pkey_st;

namespace opkiln::cache {

struct Signature {
  std::string signer;  // The raw public key. Empty on a record that this machine built.
  std::string value;

  // `body` is the digest of the encoded record.
  bool covers(const Digest& body) const;
};

// How messages and listings name a public key.
std::string key_id(const std::string& public_key);

class SigningKey {
 public:
  // Both throw Error. The file is read each time, so a replaced key takes effect at once.
  static SigningKey read_private(const std::string& path);
  static std::vector<SigningKey> read_public(const std::string& path, const Report& on_bad_key);

  // Writes NAME.key and NAME.pub, neither of which may exist.
  static SigningKey generate(const std::string& name);

  const std::string& public_key() const { return m_public_key; }
  Signature sign(const Digest& body) const;

 private:
  explicit SigningKey(evp_pkey_st* owned);
  static std::vector<SigningKey> read(const std::string& path, bool is_private,
                                      const Report& on_bad_key);

  std::shared_ptr<evp_pkey_st> m_key;
  std::string m_public_key;
};

}  // namespace opkiln::cache
