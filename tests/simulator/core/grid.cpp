#include "tests/simulator/core/grid.hpp"

#include <algorithm>
#include <list>
#include <set>

namespace simulator {
namespace {

// Rounds in which threads only poll. After the first number, another cluster starts beside them.
constexpr u64 k_idle_rounds_alone = 16;
constexpr u64 k_idle_rounds_of_a_deadlock = 20'000;

u32 warps_in_block(const Grid& grid) {
  return round_up(grid.launch.shape.block.volume(), k_warp_size) / k_warp_size;
}

bool run_warp(Warp& warp) try { return warp.run(); } catch (const Error& error) {
  const u32 lane =
      has_lane(warp.active, warp.current_lane) ? warp.current_lane : std::countr_zero(warp.active);
  fail(error.code, "{}; in thread {} of block {}, by {}", error.what(),
       warp.grid.launch.shape.block.element(warp.number * k_warp_size + lane).text(),
       warp.block.index.text(), warp.grid.program.describe(warp.index()));
}

// Gives each warp a turn, and returns false if none could use it.
bool run_round(Cluster& cluster, bool is_reversed) {
  bool has_run = false;
  const std::size_t warps = cluster.blocks[0].warps.size();
  const std::size_t count = warps * cluster.blocks.size();
  for (std::size_t turn = 0; turn < count; ++turn) {
    const std::size_t number = is_reversed ? count - 1 - turn : turn;
    has_run |= run_warp(cluster.blocks[number / warps].warps[number % warps]);
  }
  return has_run;
}

[[noreturn]] void report_deadlock(const Cluster& cluster) {
  std::set<u32> places;
  for (const Block& block : cluster.blocks) {
    for (const auto& [name, barrier] : block.barriers) {
      for (const Barrier::Waiter& waiter : barrier.waiters) {
        places.insert(waiter.path.index);
      }
    }
    for (const Warp& warp : block.warps) {
      for (const Path& path : warp.exchange.waiting) {
        places.insert(path.index);
      }
      if (warp.alive != 0) {
        places.insert(warp.some_index());
      }
    }
  }
  std::string list;
  for (const u32 place : places) {
    list += (list.empty() ? "" : "; ") + cluster.grid.program.describe(place);
  }
  fail(CUDA_ERROR_LAUNCH_FAILED, "deadlock in block {}, whose threads wait at {}",
       cluster.blocks[0].index.text(), list);
}

bool has_ended(const Cluster& cluster) {
  return std::ranges::all_of(cluster.blocks, &Block::has_ended);
}

}  // namespace

Block::Block(Cluster& home, u32 rank_in_cluster, Dim3 index_in_grid)
    : cluster(home),
      rank(rank_in_cluster),
      index(index_in_grid),
      shared(home.grid.program, home.grid.launch.shape.dynamic_shared_bytes),
      live_warps(warps_in_block(home.grid)) {
  for (u32 number = 0; number < live_warps; ++number) {
    warps.emplace_back(*this, number, rank * live_warps + number,
                       live_warps * home.grid.cluster_shape.volume());
  }
}

Cluster::Cluster(Grid& home, u64 number) : grid(home), index(home.clusters.element(number)) {
  const Dim3 shape = grid.cluster_shape;
  for (u32 rank = 0; rank < shape.volume(); ++rank) {
    const Dim3 within = shape.element(rank);
    blocks.emplace_back(*this, rank,
                        Dim3{index.x * shape.x + within.x, index.y * shape.y + within.y,
                             index.z * shape.z + within.z});
  }
}

void run_grid(Launch& launch) {
  const Dim3 blocks = launch.shape.grid;
  const Dim3 shape = launch.shape.cluster.value_or(Dim3{});
  Grid grid{.launch = launch,
            .program = launch.program,
            .cluster_shape = shape,
            .clusters = {blocks.x / shape.x, blocks.y / shape.y, blocks.z / shape.z},
            .last_regions = std::vector<Region*>(launch.program.code.size())};
  const u64 count = grid.clusters.volume();
  // A scan's blocks wait for earlier ones, and trust that those have started.
  const bool starts_at_the_end = launch.is_reversed && !launch.program.polls_global_memory;
  std::list<Cluster> running;
  u64 started = 0;
  u64 idle_rounds = 0;
  while (started < count || !running.empty()) {
    const bool has_room = (running.size() + 1) * shape.volume() <= launch.resident_blocks;
    if (running.empty() || (started < count && has_room && idle_rounds > k_idle_rounds_alone)) {
      running.emplace_back(grid, starts_at_the_end ? count - 1 - started : started);
      ++started;
      idle_rounds = 0;
    }
    grid.has_progressed = false;
    for (Cluster& cluster : running) {
      if (!run_round(cluster, launch.is_reversed != (cluster.index.x % 2 == 1))) {
        report_deadlock(cluster);
      }
    }
    running.remove_if(has_ended);
    idle_rounds = grid.has_progressed ? 0 : idle_rounds + 1;
    if (idle_rounds > k_idle_rounds_of_a_deadlock) {
      report_deadlock(running.front());
    }
  }
}

}  // namespace simulator
