// 32 threads. Those at the same instruction run together, and the earliest instruction runs first,
// so that threads which have branched apart meet again.
#pragma once

#include <bit>
#include <memory>

#include "tests/simulator/core/program.hpp"
#include "tests/simulator/core/warp_clock.hpp"

namespace simulator {

struct Block;
struct Grid;

template <class T>
using Row = std::array<T, k_warp_size>;

template <class Action>
void for_each_lane(Lanes lanes, const Action& action) {
  for (; lanes != 0; lanes &= lanes - 1) {
    action(static_cast<u32>(std::countr_zero(lanes)));
  }
}

constexpr bool has_lane(Lanes lanes, u32 lane) { return (lanes >> lane & 1) != 0; }

// Threads that are at one instruction.
struct Path {
  u32 index;
  Lanes lanes;
};

// What threads hand to each other in a shuffle, a vote or the like.
struct Exchange {
  Row<u64> values;
  Row<Lanes> members;
  std::vector<Path> waiting;
};

// A cp.async that nobody has waited for yet.
struct AsyncCopy {
  u32 lane;
  u32 groups_since;  // 0 until it is committed.
  u32 address;
  std::string bytes;
};

class Warp {
 public:
  // `in_block` and `in_cluster` count warps.
  Warp(Block& home, u32 in_block, u32 in_cluster, u32 cluster_warps);
  Warp(const Warp&) = delete;
  Warp& operator=(const Warp&) = delete;
  ~Warp();

  // Goes on until every thread waits or has ended. Returns false if none could run.
  bool run();

  template <class Slot>
  Slot* slots(Operand operand) const {
    return reinterpret_cast<Slot*>(m_banks[operand.is_constant] + operand.offset);
  }

  Lanes predicate(Operand operand) const {
    return *slots<Lanes>(operand) ^ (operand.is_negated ? k_all_lanes : 0);
  }

  // These three write the active lanes only.
  void set_predicate(Operand operand, Lanes value) const {
    Lanes& stored = *slots<Lanes>(operand);
    stored = (stored & ~active) | (value & active);
  }

  template <class Slot>
  void set(Operand operand, const Row<Slot>& values) const {
    if (active == k_all_lanes) {
      std::memcpy(slots<Slot>(operand), &values, sizeof values);
    } else {
      blend(slots<Slot>(operand), values);
    }
  }

  // These two take either size of slot.
  void set_any(Operand operand, const Row<u64>& values) const;
  Row<u64> get_any(Operand operand) const;

  char* local_memory(u32 lane) { return m_local.data() + std::size_t{lane} * m_local_stride; }

  // Of the instruction that is running.
  u32 index() const { return m_next - 1; }
  // Where some thread that has not ended will go on.
  u32 some_index() const;

  void jump(u32 target);
  // Takes the active threads off the schedule, until they are resumed.
  void suspend();
  void resume(Path path);
  // Lets all other threads run before the active ones go on at `target`.
  void yield(u32 target);

  Grid& grid;
  Block& block;
  const u32 number;  // In its block.
  Lanes alive;
  Lanes active = 0;
  u32 current_lane = 0;  // For the report of a fault.
  WarpClock clock;
  Exchange exchange;
  Lanes at_cluster_barrier = 0;
  std::vector<AsyncCopy> async_copies;

 private:
  void blend(u32* to, const Row<u32>& values) const;
  void blend(u64* to, const Row<u64>& values) const;
  void take_earliest_path();

  std::vector<CacheLine> m_registers;
  std::array<char*, 2> m_banks;
  u32 m_local_stride;
  std::vector<char> m_local;
  u32 m_next = 0;
  u32 m_stop = 0;  // The schedule is looked at again when m_next reaches this.
  Lanes m_lanes = 0;
  std::vector<Path> m_ready;
  std::vector<Path> m_yielded;
};

}  // namespace simulator
