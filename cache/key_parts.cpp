#include "cache/key_parts.hpp"

#include <fmt/core.h>

#include <charconv>

namespace opkiln::cache {
namespace {

std::string take_counted(std::string_view& text) {
  size_t size = 0;
  const char* colon = std::from_chars(text.data(), text.data() + text.size(), size).ptr;
  text.remove_prefix(std::min<size_t>(text.size(), colon - text.data() + 1));
  const std::string_view piece = text.substr(0, size);
  text.remove_prefix(piece.size());
  return std::string(piece);
}

}  // namespace

std::string encode_key_parts(const KeyParts& parts) {
  std::string text;
  for (const auto& [name, value] : parts) {
    text += fmt::format("{}:{}{}:{}", name.size(), name, value.size(), value);
  }
  return text;
}

KeyParts decode_key_parts(std::string_view text) {
  KeyParts parts;
  while (!text.empty()) {
    const std::string name = take_counted(text);
    parts[name] = take_counted(text);
  }
  return parts;
}

}  // namespace opkiln::cache
