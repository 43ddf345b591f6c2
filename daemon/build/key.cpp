#include "daemon/build/key.hpp"

#include <fmt/core.h>
#include <opkiln/op.h>

#include <charconv>

namespace opkiln::daemon {
namespace {

// Raise this when the meaning of a record's signatures or inputs, or the generated calling code,
// changes. Older records then go unused.
constexpr int k_key_version = 1;

constexpr std::string_view k_content_mark = "sha256:";

std::string counted(std::string_view text) { return fmt::format("{}:{}", text.size(), text); }

std::string take_counted(std::string_view& text) {
  size_t size = 0;
  const char* colon = std::from_chars(text.data(), text.data() + text.size(), size).ptr;
  text.remove_prefix(std::min<size_t>(text.size(), colon - text.data() + 1));
  const std::string_view piece = text.substr(0, size);
  text.remove_prefix(piece.size());
  return std::string(piece);
}

std::string describe_change(const std::string& name, const std::string& now,
                            const std::string& was) {
  if (now.starts_with(k_content_mark) || was.starts_with(k_content_mark)) {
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
    value += (value.empty() ? "" : " ") + (plain ? word : "{" + counted(word) + "}");
  }
  add(name, value);
}

void RequestKey::add_content(const std::string& name, const cache::Digest& digest) {
  add(name, std::string(k_content_mark) + digest.hex());
}

void RequestKey::add_all(const std::string& prefix, const RequestKey& other) {
  for (const auto& [name, value] : other.m_parts) {
    add(prefix + name, value);
  }
}

std::string RequestKey::text() const {
  std::string text;
  for (const auto& [name, value] : m_parts) {
    text += counted(name) + counted(value);
  }
  return text;
}

Words RequestKey::differences(std::string_view earlier) const {
  std::map<std::string, std::pair<std::string, std::string>> now_and_was;
  for (const auto& [name, value] : m_parts) {
    now_and_was[name].first = value;
  }
  while (!earlier.empty()) {
    const std::string name = take_counted(earlier);
    now_and_was[name].second = take_counted(earlier);
  }
  Words phrases;
  for (const auto& [name, values] : now_and_was) {
    if (values.first != values.second) {
      phrases.push_back(describe_change(name, values.first, values.second));
    }
  }
  return phrases;
}

}  // namespace opkiln::daemon
