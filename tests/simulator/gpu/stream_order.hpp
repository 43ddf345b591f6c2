// Which work is known to come before which, as vector clocks over the streams. All work is done at
// once, so this is what shows that a GPU could have done it in another order.
#pragma once

#include <vector>

#include "tests/simulator/basics.hpp"

namespace simulator {

// For each stream, how many of its operations lie in the past.
class Clock {
 public:
  u64 operator[](u32 stream) const { return stream < m_ticks.size() ? m_ticks[stream] : 0; }

  void tick(u32 stream);
  void join(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  std::vector<u64> m_ticks;
};

struct Use {
  Range range;
  Access access;
};

// An operation, at the moment that its stream runs it.
struct Moment {
  std::string_view name;
  u32 stream;
  const Clock& clock;
};

// The uses of one allocation that the host has not yet waited for.
class UseHistory {
 public:
  // Throws if an earlier use conflicts with this one, and nothing orders the two.
  void add(const Use& use, const Moment& now, const Clock& host);

 private:
  struct Entry {
    Use use;
    u32 stream;
    u64 tick;
    const std::string* name;
  };

  std::vector<Entry> m_entries;
};

}  // namespace simulator
