#include "daemon/prewarm/list_text.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace opkiln::daemon {
namespace {

// In UTF-8, U+10FF80 to U+10FFFF are this, then 0xBE or 0xBF, then the byte's low six bits.
constexpr std::string_view k_escape_prefix = "\xF4\x8F";

bool is_utf8(const std::string& bytes) try {
  return !nlohmann::json(bytes).dump().empty();
} catch (const nlohmann::json::type_error&) {
  return false;
}

}  // namespace

std::string toml_string(const std::string& bytes) {
  const bool is_text = is_utf8(bytes) && bytes.find(k_escape_prefix) == std::string::npos;
  std::string text = "\"";
  for (const char letter : bytes) {
    const unsigned byte = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') {
      text += {'\\', letter};
    } else if (letter == '\n') {
      text += "\\n";
    } else if (byte < 0x20 || byte == 0x7F) {
      text += fmt::format("\\u{:04X}", byte);
    } else if (byte >= 0x80 && !is_text) {
      text += fmt::format("\\U0010FF{:02X}", byte);
    } else {
      text += letter;
    }
  }
  return text + "\"";
}

std::string bytes_of_toml(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    if (text.starts_with(k_escape_prefix) && text.size() >= 4 && (text[2] & 0xFE) == 0xBE) {
      bytes += static_cast<char>(0x80 | (text[2] & 1) << 6 | (text[3] & 0x3F));
      text.remove_prefix(4);
    } else {
      bytes += text.front();
      text.remove_prefix(1);
    }
  }
  return bytes;
}

}  // namespace opkiln::daemon
