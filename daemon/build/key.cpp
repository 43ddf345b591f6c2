#include "daemon/build/key.hpp"

#include <fmt/core.h>
#include <opkiln/op.h>

#include "cache/key_parts.hpp"

namespace opkiln::daemon {
namespace {

// Raise this when the meaning of a record's details or inputs, or the generated calling code,
// changes. Older records then go unused.
constexpr int k_key_version = 1;

std::string describe_change(const std::string& name, const std::string& now,
                            const std::string& was) {
  if (cache::is_digest_part(now) || cache::is_digest_part(was)) {
    return name + (was.empty() ? " is new" : now.empty() ? " is gone" : " changed");
  }
  return fmt::format("{} {}, was {}", name, now.empty() ? "none" : now, was.empty() ? "none" : was);
}

}  // namespace

RequestKey::RequestKey(std::string_view kind) {
  add("format", fmt::format("{} {}.{}", kind, k_key_version, OPKILN_ABI_VERSION));
}

void RequestKey::add(const std::string& name, std::string value) {
  m_parts[name] = std::move(value);
}

void RequestKey::add(const std::string& name, const Words& words) {
  std::string value;
  for (const std::string& word : words) {
    const bool plain = !word.empty() && word.find_first_of(" {") == std::string::npos;
    value +=
        (value.empty() ? "" : " ") + (plain ? word : fmt::format("{{{}:{}}}", word.size(), word));
  }
  add(name, value);
}

void RequestKey::add_content(const std::string& name, const cache::Digest& digest) {
  add(name, cache::digest_part(digest));
}

void RequestKey::add_all(const std::string& prefix, const RequestKey& other) {
  for (const auto& [name, value] : other.m_parts) {
    add(prefix + name, value);
  }
}

std::string RequestKey::text() const { return cache::encode_key_parts(m_parts); }

Words RequestKey::differences(std::string_view earlier) const {
  std::map<std::string, std::pair<std::string, std::string>> now_and_was;
  for (const auto& [name, value] : m_parts) {
    now_and_was[name].first = value;
  }
  for (const auto& [name, value] : cache::decode_key_parts(earlier)) {
    now_and_was[name].second = value;
  }
  Words phrases;
  for (const auto& [name, values] : now_and_was) {
    // Another machine's record has digests in place of most values.
    if (values.first != values.second &&
        cache::digest_part(cache::Digest::of(values.first)) != values.second) {
      phrases.push_back(describe_change(name, values.first, values.second));
    }
  }
  return phrases;
}

}  // namespace opkiln::daemon
