#pragma once

#include "base/text.hpp"
#include "cache/digest.hpp"

namespace opkiln::daemon {

// Named parts, so that a miss can say which of them differs.
class RequestKey {
 public:
  explicit RequestKey(std::string_view kind);

  void add(const std::string& name, std::string value);
  void add(const std::string& name, const Words& words);
  void add_content(const std::string& name, const cache::Digest& digest);
  void add_all(const std::string& prefix, const RequestKey& other);

  // Unambiguous whatever bytes the parts hold. Records keep it as their key_parts.
  std::string text() const;
  cache::Digest digest() const { return cache::Digest::of(text()); }

  // A phrase for each part that is not as in an earlier key's text.
  Words differences(std::string_view earlier) const;

 private:
  std::map<std::string, std::string> m_parts;
};

}  // namespace opkiln::daemon
