// Command lines.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::daemon {

using Words = std::vector<std::string>;

inline void append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

inline Words operator+(Words words, const Words& more) {
  append(words, more);
  return words;
}

// Splits at blanks, but for those in quotes or after a backslash. Nothing is expanded.
Words split_words(std::string_view text);

}  // namespace opkiln::daemon
