#include "cache/trust.hpp"

#include <algorithm>

namespace opkiln::cache {

bool Trust::has(const std::string& signer) { return std::ranges::count(keys(), signer) != 0; }

const std::vector<std::string>& Trust::keys() {
  if (m_keys) {
    return *m_keys;
  }
  m_keys.emplace();
  const auto complain = [&](const std::string& fault, const char* setting) {
    warn(m_access, fmt::format("{}. What it signed is not used. Check {}.", fault, setting));
  };
  const Report complain_of_trusted = [&](const std::string& fault) {
    complain(fault, "OPKILN_TRUSTED_KEYS");
  };
  for (const std::string& path : m_access.trusted_keys) {
    try {
      for (const SigningKey& key : SigningKey::read_public(path, complain_of_trusted)) {
        m_keys->push_back(key.public_key());
      }
    } catch (const Error& error) {
      complain_of_trusted(error.what());
    }
  }
  try {
    if (!m_access.signing_key.empty()) {
      m_keys->push_back(SigningKey::read_private(m_access.signing_key).public_key());
    }
  } catch (const Error& error) {
    complain(error.what(), "OPKILN_SIGNING_KEY");
  }
  return *m_keys;
}

}  // namespace opkiln::cache
