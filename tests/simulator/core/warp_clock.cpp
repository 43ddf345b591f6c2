#include "tests/simulator/core/warp_clock.hpp"

#include <algorithm>

#include "tests/simulator/core/warp.hpp"

namespace simulator {

void join_epochs(Epochs& into, const Epochs& other) {
  into.resize(std::max(into.size(), other.size()));
  for (std::size_t warp = 0; warp < other.size(); ++warp) {
    into[warp] = std::max(into[warp], other[warp]);
  }
}

void WarpClock::release(Epochs& into) {
  join_epochs(into, m_known);
  into[m_warp] = m_epoch++;
}

void WarpClock::synchronise_lanes(Lanes members) {
  if (!m_known_by_lane) {
    m_known_by_lane = std::make_unique<std::array<LaneEpochs, k_warp_size>>();
  }
  LaneEpochs joined{};
  for_each_lane(members, [&](u32 member) {
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      joined[lane] = std::max(joined[lane], (*m_known_by_lane)[member][lane]);
    }
    joined[member] = m_epoch;
  });
  for_each_lane(members, [&](u32 member) { (*m_known_by_lane)[member] = joined; });
  ++m_epoch;
}

}  // namespace simulator
