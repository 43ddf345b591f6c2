#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "cache/record.hpp"

namespace opkiln::cache {

// Nothing if a record cannot serve; otherwise the highest rank wins. Runs with no lock held.
using Rank = std::function<std::optional<int>(const Record&)>;

// The candidates that can serve, best first. Equals keep their order.
template <class Candidate>
std::vector<Candidate> in_rank_order(std::vector<Candidate> candidates, const Rank& rank) {
  std::multimap<int, Candidate*, std::greater<>> ranked;
  for (Candidate& candidate : candidates) {
    if (const std::optional<int> value = rank(*candidate.record)) {
      ranked.emplace(*value, &candidate);
    }
  }
  return transformed(ranked, [](auto& entry) { return std::move(*entry.second); });
}

}  // namespace opkiln::cache
