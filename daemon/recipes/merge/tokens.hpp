// The tokens of preprocessed C++.
#pragma once

#include <cstdint>
#include <span>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opkiln::daemon {

// It cannot be shown that a file would keep its meaning among others. The message says why.
struct Unmergeable : Error {
  using Error::Error;
};

struct Token {
  // A pragma's words stand between its two marks.
  enum Kind : std::uint8_t { word, literal, punctuation, pragma_start, pragma_end };

  std::string_view text;
  std::uint32_t line = 0;
  std::uint16_t file = 0;  // Its position among the names that `tokenize` keeps.
  Kind kind = word;
  bool is_attached = false;  // To the one before. So ">>" is two tokens, and still a shift.
};

using Tokens = std::span<const Token>;

// As in `# 12 "file.h" 1`.
struct LineMarker {
  std::uint32_t line = 0;
  std::string_view file;
  bool enters = false;
  bool returns = false;
};

std::optional<LineMarker> read_line_marker(std::string_view line);

// Passes over line markers and #include lines. Without `files` it keeps no places.
std::vector<Token> tokenize(std::string_view text, Words* files = nullptr);

using Hash = std::uint64_t;

inline Hash hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }
Hash hash_of(Tokens tokens);
Hash combined(Hash first, Hash second);

bool has_token(Tokens tokens, std::string_view text);

// `words` has a blank at each end and between any two.
bool is_one_of(std::string_view word, std::string_view words);

}  // namespace opkiln::daemon
