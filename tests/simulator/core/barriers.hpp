// The ways in which threads wait for each other.
#pragma once

#include "tests/simulator/core/warp.hpp"

namespace simulator {

// One of a block's 16, between its first arrival and its last.
struct Barrier {
  struct Waiter {
    Warp* warp;
    Path path;
  };

  // Gives the result of a bar.red to the active threads.
  using Reduce = void(Warp&, const Instruction&, const Barrier&);

  u32 expected_warps = 0;  // 0 for all that have not ended.
  Row<Lanes> arrived{};    // For each warp.
  std::vector<Waiter> waiters;
  Epochs epochs;
  u32 voters = 0;
  u32 votes = 0;
};

struct Arrival {
  u32 barrier;
  u32 expected_threads;  // 0 for the whole block.
  bool waits;
  bool is_aligned;
  Lanes votes;
};

void arrive_at_barrier(Warp& warp, const Arrival& arrival);

// An mbarrier.
struct MemoryBarrier {
  // Starts the next phase if nothing is outstanding.
  void settle();

  i64 expected = 0;
  i64 pending = 0;
  i64 pending_bytes = 0;
  u64 phase = 0;
  Epochs arriving;
  Epochs arrived;
};

// Whether the cluster's barrier lets the active threads pass.
bool passes_cluster_barrier(Warp& warp);

// The active threads have put their values and members into the warp's exchange. Once all members
// have done so, the instruction's function runs, which is a Handler.
void exchange_in_warp(Warp& warp, const Instruction& instruction);

// Nobody waits for the active threads any more.
void end_threads(Warp& warp);

}  // namespace simulator
