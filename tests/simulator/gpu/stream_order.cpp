#include "tests/simulator/gpu/stream_order.hpp"

#include <algorithm>
#include <ranges>
#include <set>

namespace simulator {
namespace {

const std::string* lasting_copy(std::string_view name) {
  static auto& names = *new std::set<std::string, std::less<>>();
  const auto found = names.find(name);
  return &*(found != names.end() ? found : names.emplace(name).first);
}

}  // namespace

void Clock::tick(u32 stream) {
  m_ticks.resize(std::max<std::size_t>(m_ticks.size(), stream + 1));
  ++m_ticks[stream];
}

void Clock::join(const Clock& other) {
  m_ticks.resize(std::max(m_ticks.size(), other.m_ticks.size()));
  for (std::size_t stream = 0; stream < other.m_ticks.size(); ++stream) {
    m_ticks[stream] = std::max(m_ticks[stream], other.m_ticks[stream]);
  }
}

bool Clock::covers(const Clock& other) const {
  for (u32 stream = 0; stream < other.m_ticks.size(); ++stream) {
    if ((*this)[stream] < other.m_ticks[stream]) {
      return false;
    }
  }
  return true;
}

void UseHistory::add(const Use& use, const Moment& now, const Clock& host) {
  // The latest conflict is the one to name. Older ones may be of a tensor that has been freed.
  for (const Entry& earlier : m_entries | std::views::reverse) {
    const bool conflicts = use.access != earlier.use.access || use.access == Access::write;
    if (conflicts && earlier.use.range.overlaps(use.range) &&
        now.clock[earlier.stream] < earlier.tick) {
      fail(CUDA_ERROR_LAUNCH_FAILED,
           "a race between streams: nothing orders the {} by {} on stream {} after the {} by {} on "
           "stream {}",
           name_of(use.access), now.name, now.stream, name_of(earlier.use.access), *earlier.name,
           earlier.stream);
    }
  }
  // Whatever would conflict with these later will conflict with the new entry too.
  std::erase_if(m_entries, [&](const Entry& earlier) {
    const bool is_covered = use.range.holds(earlier.use.range.begin, earlier.use.range.size()) &&
                            now.clock[earlier.stream] >= earlier.tick &&
                            (use.access == Access::write || use.access == earlier.use.access);
    return is_covered || host[earlier.stream] >= earlier.tick;
  });
  m_entries.push_back({use, now.stream, now.clock[now.stream], lasting_copy(now.name)});
}

}  // namespace simulator
