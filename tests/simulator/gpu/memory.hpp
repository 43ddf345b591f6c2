// Device memory and pinned host memory.
#pragma once

#include <map>
#include <set>

#include "tests/simulator/core/launch.hpp"
#include "tests/simulator/gpu/gpus.hpp"
#include "tests/simulator/gpu/stream_order.hpp"

namespace simulator {

// Host code that follows a device address crashes, as it should. The bytes lie this much higher.
constexpr u64 k_host_view_offset = u64{256} << 30;

// The live tensors of torch's caching allocator: their ends, by their beginnings.
using Pieces = std::map<u64, u64>;

struct Allocation {
  Range range;
  const Gpu* gpu = nullptr;  // Null for pinned memory.
  bool is_divided = false;   // Only its Pieces may be used.
  UseHistory history;

  char* host(u64 address) const {
    return reinterpret_cast<char*>(gpu != nullptr ? address + k_host_view_offset : address);
  }
};

class Memory {
 public:
  Memory();

  // It is zero. Gaps lie between allocations, and an address is not soon used again.
  Allocation& allocate(const Gpu& gpu, u64 bytes);
  void pin(void* memory, u64 bytes);
  // Frees device memory, and forgets pinned memory.
  void release(u64 address);

  u64 bytes_in_use(const Gpu& gpu) { return m_bytes_in_use[gpu.index]; }

  bool is_device_address(u64 address) const { return m_arena.holds(address, 1); }
  Allocation* holding(u64 address);
  // These two throw unless one allocation holds the bytes, and the second unless `gpu` may use
  // them.
  Allocation& require_holding(Range range, CUresult code);
  Region region_for(const Gpu& gpu, Range range, const Pieces& live);

  Pieces pieces;

 private:
  [[noreturn]] void report_stray(Range range, CUresult code) const;
  u64 find_room(u64 bytes);

  Range m_arena;
  u64 m_next;
  std::map<u64, Allocation> m_allocations;
  std::map<int, u64> m_bytes_in_use;
};

}  // namespace simulator
