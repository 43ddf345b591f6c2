#include "tests/simulator/core/barriers.hpp"

#include <algorithm>
#include <utility>

#include "tests/simulator/core/grid.hpp"

namespace simulator {
namespace {

constexpr u32 k_barriers_in_a_block = 16;

bool is_complete(const Barrier& barrier, const Block& block) {
  u32 arrived = 0;
  for (const Warp& warp : block.warps) {
    const Lanes lanes = barrier.arrived[warp.number];
    const bool counts = barrier.expected_warps == 0 || lanes != 0;
    arrived += counts && (warp.alive & ~lanes) == 0 ? 1 : 0;
  }
  return arrived >= (barrier.expected_warps != 0 ? barrier.expected_warps : block.warps.size());
}

// Returns whether it opened.
bool open_if_complete(Barrier& barrier, Block& block) {
  if (!is_complete(barrier, block)) {
    return false;
  }
  Grid& grid = block.cluster.grid;
  join_epochs(barrier.epochs, block.of_ended_threads);
  for (const auto& [warp, path] : barrier.waiters) {
    const Instruction& instruction = grid.program.code[path.index];
    if (auto* reduce = instruction.function_as<Barrier::Reduce>()) {
      warp->active = path.lanes;
      reduce(*warp, instruction, barrier);
    }
    warp->clock.acquire(barrier.epochs);
    warp->resume({path.index + 1, path.lanes});
  }
  grid.has_progressed = true;
  return true;
}

// With a count of threads, warps may meet from different places on purpose.
void check_alignment(const Warp& warp, const Barrier& barrier) {
  for (const Barrier::Waiter& other : barrier.waiters) {
    if (other.path.index != warp.index() && (other.warp == &warp || barrier.expected_warps == 0)) {
      fail(CUDA_ERROR_LAUNCH_FAILED, "threads wait at different barriers; others are at {}",
           warp.grid.program.describe(other.path.index));
    }
  }
}

// The threads among `candidates` whose members are all among them too, with the same mask.
Lanes complete_groups(const Warp& warp, Lanes candidates) {
  const Row<Lanes>& members = warp.exchange.members;
  Lanes complete = 0;
  for (Lanes rest = candidates; rest != 0;) {
    const Lanes mask = members[std::countr_zero(rest)];
    Lanes group = 0;
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      group |= (members[lane] == mask ? 1U : 0U) << lane;
    }
    group &= candidates;
    complete |= group == (mask & warp.alive) ? group : 0;
    rest &= ~group;
  }
  return complete;
}

void finish_exchanges(Warp& warp) {
  const std::vector<Instruction>& code = warp.grid.program.code;
  std::vector<Path>& waiting = warp.exchange.waiting;
  const std::vector<Path> before = waiting;
  for (Path& path : waiting) {
    const Instruction& instruction = code[path.index];
    Lanes alike = 0;
    for (const Path& other : before) {
      alike |= code[other.index].function == instruction.function ? other.lanes : 0;
    }
    warp.active = path.lanes & complete_groups(warp, alike);
    if (warp.active != 0) {
      instruction.function_as<void(Warp&, const Instruction&)>()(warp, instruction);
      warp.resume({path.index + 1, warp.active});
      path.lanes &= ~warp.active;
    }
  }
  std::erase_if(waiting, [](const Path& path) { return path.lanes == 0; });
}

}  // namespace

void arrive_at_barrier(Warp& warp, const Arrival& arrival) {
  require(arrival.barrier < k_barriers_in_a_block && arrival.expected_threads % k_warp_size == 0,
          CUDA_ERROR_ILLEGAL_INSTRUCTION, "there is no barrier {} for {} threads", arrival.barrier,
          arrival.expected_threads);
  Barrier& barrier = warp.block.barriers[arrival.barrier];
  barrier.expected_warps = arrival.expected_threads / k_warp_size;
  barrier.arrived[warp.number] |= warp.active;
  barrier.voters += std::popcount(warp.active);
  barrier.votes += std::popcount(warp.active & arrival.votes);
  warp.clock.release(barrier.epochs);
  if (arrival.waits) {
    if (arrival.is_aligned && warp.grid.launch.checks.barriers) {
      check_alignment(warp, barrier);
    }
    barrier.waiters.push_back({&warp, {warp.index(), warp.active}});
    warp.suspend();
  }
  if (open_if_complete(barrier, warp.block)) {
    warp.block.barriers.erase(arrival.barrier);
  }
}

void MemoryBarrier::settle() {
  if (pending == 0 && pending_bytes == 0) {
    pending = expected;
    ++phase;
    arrived = arriving;
  }
}

bool passes_cluster_barrier(Warp& warp) {
  Cluster& cluster = warp.block.cluster;
  if ((warp.at_cluster_barrier & warp.active) != 0) {
    for (const Block& block : cluster.blocks) {
      for (const Warp& other : block.warps) {
        if ((other.alive & ~other.at_cluster_barrier) != 0) {
          return false;
        }
      }
    }
    for (Block& block : cluster.blocks) {
      for (Warp& other : block.warps) {
        other.at_cluster_barrier = 0;
      }
    }
    cluster.arrived = cluster.arriving;
    cluster.grid.has_progressed = true;
  }
  warp.clock.acquire(cluster.arrived);
  return true;
}

void exchange_in_warp(Warp& warp, const Instruction& instruction) {
  if (complete_groups(warp, warp.active) == warp.active) {
    instruction.function_as<void(Warp&, const Instruction&)>()(warp, instruction);
    return;
  }
  for_each_lane(warp.active, [&](u32 lane) {
    warp.current_lane = lane;
    require(has_lane(warp.exchange.members[lane], lane), CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "the thread is not in its own mask, {:#x}", warp.exchange.members[lane]);
  });
  warp.exchange.waiting.push_back({warp.index(), warp.active});
  warp.suspend();
  finish_exchanges(warp);
}

void end_threads(Warp& warp) {
  Block& block = warp.block;
  warp.alive &= ~warp.active;
  warp.suspend();
  warp.clock.release(block.of_ended_threads);
  warp.grid.has_progressed = true;
  block.live_warps -= warp.alive == 0 ? 1 : 0;
  if (!warp.exchange.waiting.empty()) {
    finish_exchanges(warp);
  }
  for (auto entry = block.barriers.begin(); entry != block.barriers.end();) {
    entry = open_if_complete(entry->second, block) ? block.barriers.erase(entry) : std::next(entry);
  }
}

}  // namespace simulator
