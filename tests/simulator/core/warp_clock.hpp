// Which accesses to shared memory come before a warp's next one, as vector clocks over the warps of
// a cluster. Running in step orders nothing, as the GPU does not promise it.
#pragma once

#include <memory>

#include "tests/simulator/core/program.hpp"

namespace simulator {

// For each warp, the last of its epochs that is over.
using Epochs = std::vector<u32>;

void join_epochs(Epochs& into, const Epochs& other);

// Who accessed something, and when.
struct Stamp {
  u32 epoch = 0;  // 0 for nobody.
  u32 instruction = 0;
  u16 warp = 0;
  u8 lane = 0;
  bool is_atomic = false;
};

class WarpClock {
 public:
  WarpClock(u32 warp, u32 warps) : m_warp(warp), m_known(warps) {}

  Stamp stamp(u32 lane, u32 instruction, bool is_atomic) const {
    return {m_epoch, instruction, static_cast<u16>(m_warp), static_cast<u8>(lane), is_atomic};
  }

  bool follows(const Stamp& earlier, u32 lane) const {
    return m_known[earlier.warp] >= earlier.epoch ||
           (earlier.warp == m_warp &&
            (earlier.lane == lane ||
             (m_known_by_lane && (*m_known_by_lane)[lane][earlier.lane] >= earlier.epoch)));
  }

  // One thread's release stands for its whole warp's.
  void release(Epochs& into);
  void acquire(const Epochs& from) { join_epochs(m_known, from); }

  void synchronise_warp() { m_known[m_warp] = m_epoch++; }
  void synchronise_lanes(Lanes members);

 private:
  using LaneEpochs = std::array<u32, k_warp_size>;

  u32 m_warp;
  u32 m_epoch = 1;
  Epochs m_known;
  std::unique_ptr<std::array<LaneEpochs, k_warp_size>> m_known_by_lane;
};

}  // namespace simulator
