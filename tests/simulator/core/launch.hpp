// Runs a program over a grid, and throws at the first fault.
#pragma once

#include <functional>

#include "tests/simulator/core/program.hpp"

namespace simulator {

struct Shape {
  Dim3 grid;
  Dim3 block;
  u32 dynamic_shared_bytes = 0;
  std::optional<Dim3> cluster;
  bool is_cooperative = false;
};

// The checks that code which works on a GPU can fail.
struct Checks {
  bool barriers = true;
  bool races = true;
  bool streams = true;
  bool uninitialised = true;
};

struct Counts {
  u64 warp_instructions = 0;
  u64 thread_instructions = 0;
  u64 loaded_bytes = 0;  // These three are of global memory.
  u64 stored_bytes = 0;
  u64 sectors = 0;  // Of 32 bytes, summed over the warps' accesses.
  u64 shared_bytes = 0;
};

// An allocation, and how far each kind of access has reached in it.
struct Region {
  Range range;
  char* host = nullptr;
  std::array<Range, 3> touched{{{~u64{0}, 0}, {~u64{0}, 0}, {~u64{0}, 0}}};
};

struct Launch {
  const Program& program;
  Shape shape;
  std::string_view parameters;
  // Throws unless one allocation holds those bytes.
  std::function<Region(u64 address, u64 bytes)> find_region;
  Checks checks;
  u64 resident_blocks = 1;
  u64 grid_workspace = 0;  // For grid.sync().
  // Blocks and warps run in an order that changes with this, so that a result which needs one
  // shows.
  bool is_reversed = false;
  bool counts_sectors = false;

  Counts counts;
  std::map<u64, Region> regions;
};

void run_grid(Launch& launch);

}  // namespace simulator
