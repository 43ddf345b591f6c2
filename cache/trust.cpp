#include "cache/trust.hpp"

#include <algorithm>

namespace opkiln::cache {

bool Trust::has(const std::string& signer) { return std::ranges::count(keys(), signer) != 0; }

const std::vector<std::string>& Trust::keys() {
  if (m_keys) {
    return *m_keys;
  }
  m_keys.emplace();
  const auto add = [&](auto read, const std::string& path, const char* setting) {
    try {
      for (const SigningKey& key : std::vector<SigningKey>{read(path)}) {
        m_keys->push_back(key.public_key());
      }
    } catch (const Error& error) {
      warn(m_access,
           fmt::format("{}. What it signed is not used. Check {}.", error.what(), setting));
    }
  };
  for (const std::string& path : m_access.trusted_keys) {
    add(SigningKey::read_public, path, "OPKILN_TRUSTED_KEYS");
  }
  if (!m_access.signing_key.empty()) {
    add(SigningKey::read_private, m_access.signing_key, "OPKILN_SIGNING_KEY");
  }
  return *m_keys;
}

}  // namespace opkiln::cache
