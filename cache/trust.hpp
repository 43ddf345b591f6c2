#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cache/access.hpp"
#include "cache/signing.hpp"

namespace opkiln::cache {

// The keys that one caller trusts now: its trusted keys and its own signing key. They are read
// when first needed. One that cannot be read is a warning, and is not trusted.
class Trust {
 public:
  explicit Trust(const Access& access) : m_access(access) {}

  bool has(const std::string& signer);

  // For a record in a store on this machine, whose signature was checked on its way in.
  bool accepts_stored(const Signature& signature) {
    return signature.signer.empty() || has(signature.signer);
  }

 private:
  const std::vector<std::string>& keys();

  const Access& m_access;
  std::optional<std::vector<std::string>> m_keys;
};

}  // namespace opkiln::cache
