#include "daemon/recipes/variants.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_most_variants = 10'000;

bool continues_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

void expand_braces(const std::string& pattern, Words& names) {
  const size_t open = pattern.find('{');
  if (open == std::string::npos) {
    names.push_back(normalise_instantiation(pattern));
    if (names.size() > k_most_variants) {
      fail("op.toml's variants expand to more than {} kernels. List fewer.", k_most_variants);
    }
    return;
  }
  std::vector<size_t> cuts{open};
  int depth = 1;
  for (size_t at = open + 1; at < pattern.size() && depth > 0; ++at) {
    depth += (pattern[at] == '{') - (pattern[at] == '}');
    if (depth == 0 || (depth == 1 && pattern[at] == ',')) {
      cuts.push_back(at);
    }
  }
  if (depth > 0) {
    fail("the variant '{}' in op.toml has a '{{' that is never closed.", pattern);
  }
  for (size_t index = 1; index < cuts.size(); ++index) {
    const size_t start = cuts[index - 1] + 1;
    expand_braces(pattern.substr(0, open) + pattern.substr(start, cuts[index] - start) +
                      pattern.substr(cuts.back() + 1),
                  names);
  }
}

}  // namespace

std::string normalise_instantiation(std::string_view name) {
  std::string normal;
  bool after_blank = false;
  for (const char c : name) {
    if (std::isspace(static_cast<unsigned char>(c))) {
      after_blank = true;
      continue;
    }
    if (!continues_word(c) && std::string_view("<>,:*&()+-.").find(c) == std::string_view::npos) {
      fail("'{}' is not the name of a kernel, such as 'fill<float, 4>'.", name);
    }
    if (after_blank && !normal.empty() && continues_word(normal.back()) && continues_word(c)) {
      normal += ' ';
    }
    normal += c;
    after_blank = false;
  }
  return normal;
}

Words expand_variants(const Words& patterns) {
  Words names;
  for (const std::string& pattern : patterns) {
    expand_braces(pattern, names);
  }
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

}  // namespace opkiln::daemon
