// The simulated GPUs and their limits.
#pragma once

#include <vector>

#include "tests/simulator/basics.hpp"

namespace simulator {

constexpr int k_default_shared_bytes = 48 << 10;
constexpr int k_registers_in_a_block = 65536;
constexpr Dim3 k_largest_grid{0x7fffffff, 65535, 65535};
constexpr Dim3 k_largest_block{1024, 1024, 64};

struct Gpu {
  int index;
  int capability;  // 86 for 8.6.
  int multiprocessors;
  u64 memory_bytes;

  std::string name() const;
  int max_shared_bytes() const;
  int resident_threads() const;
  // The runtime numbers them as the driver does.
  int attribute(int number) const;
};

// Those of SIMULATOR_GPUS that CUDA_VISIBLE_DEVICES leaves.
std::vector<Gpu> visible_gpus();

// What code was built for.
struct Target {
  bool is_ptx = false;
  int capability = 0;
  char suffix = '\0';  // Or 'a' or 'f'.
  int least_driver = 0;

  std::string name() const;
  bool runs_on(const Gpu& gpu) const;
  // Throws what the driver would.
  void require_loadable(const Gpu& gpu) const;
};

}  // namespace simulator
