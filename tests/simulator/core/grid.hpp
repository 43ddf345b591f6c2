// The blocks that are running.
#pragma once

#include <deque>

#include "tests/simulator/core/barriers.hpp"
#include "tests/simulator/core/launch.hpp"
#include "tests/simulator/core/shared_memory.hpp"

namespace simulator {

struct Cluster;

struct Block {
  Block(Cluster& home, u32 rank_in_cluster, Dim3 index_in_grid);

  bool has_ended() const { return live_warps == 0; }

  Cluster& cluster;
  const u32 rank;
  const Dim3 index;
  SharedMemory shared;
  std::deque<Warp> warps;
  u32 live_warps;
  Epochs of_ended_threads;
  std::map<u32, Barrier> barriers;
  std::map<u32, MemoryBarrier> memory_barriers;  // By their addresses.
};

// Without clusters, each block is one.
struct Cluster {
  Cluster(Grid& home, u64 number);

  Grid& grid;
  Dim3 index;
  std::deque<Block> blocks;
  Epochs arriving;  // At its barrier.
  Epochs arrived;
};

struct Grid {
  Launch& launch;
  const Program& program;
  Dim3 cluster_shape;
  Dim3 clusters;
  std::vector<Region*> last_regions;  // For each instruction.
  bool has_progressed = false;        // Something has happened that a thread may be waiting for.
};

}  // namespace simulator
