#include "daemon/recipes/op/variants.hpp"

#include <algorithm>
#include <cstdio>

#include "base/error.hpp"
#include "client/protocol/signature.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_most_variants = 10'000;

// The alternatives of "{a,b}", of "{1..3}" or of "{2..8..2}", given the texts between its commas.
Words alternatives_in(const Words& pieces) {
  int first = 0;
  int last = 0;
  int step = 1;
  // NOLINTNEXTLINE(cert-err34-c)
  if (pieces.size() > 1 ||
      std::sscanf(pieces[0].c_str(), "%9d..%9d..%9d", &first, &last, &step) < 2) {
    return pieces;
  }
  step = std::max(std::abs(step), 1) * (last < first ? -1 : 1);
  Words numbers;
  for (int number = first;
       (step > 0 ? number <= last : number >= last) && numbers.size() <= k_most_variants;
       number += step) {
    numbers.push_back(std::to_string(number));
  }
  return numbers;
}

void expand_braces(const std::string& pattern, Words& names) {
  const size_t open = pattern.find('{');
  if (open == std::string::npos) {
    names.push_back(client::normalise_instantiation(pattern));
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
  Words pieces;
  for (size_t index = 1; index < cuts.size(); ++index) {
    pieces.push_back(pattern.substr(cuts[index - 1] + 1, cuts[index] - cuts[index - 1] - 1));
  }
  for (const std::string& alternative : alternatives_in(pieces)) {
    expand_braces(pattern.substr(0, open) + alternative + pattern.substr(cuts.back() + 1), names);
  }
}

}  // namespace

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
