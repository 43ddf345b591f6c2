// Command lines.
#pragma once

#include <string>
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

}  // namespace opkiln::daemon
