#pragma once

#include <functional>
#include <map>
#include <vector>

#include "cache/cache.hpp"

namespace opkiln::cache {

// The candidates that can serve, best first. Equals keep their order.
template <class Candidate>
std::vector<Candidate> in_rank_order(std::vector<Candidate> candidates, const Rank& rank) {
  std::multimap<int, Candidate*, std::greater<>> ranked;
  for (Candidate& candidate : candidates) {
    if (const std::optional<int> value = rank(*candidate.record)) {
      ranked.emplace(*value, &candidate);
    }
  }
  std::vector<Candidate> ordered;
  for (const auto& [value, candidate] : ranked) {
    ordered.push_back(std::move(*candidate));
  }
  return ordered;
}

}  // namespace opkiln::cache
