// A block's shared memory, with its bounds and the last accesses to each cell.
#pragma once

#include "tests/simulator/core/warp.hpp"

namespace simulator {

// Dynamic shared memory comes first, so that its address is known when a kernel is decoded.
constexpr u32 k_dynamic_shared_address = 1024;
constexpr u32 k_static_shared_address = 256 << 10;
// Above these bits an address has 0 for the thread's own block, or else a rank plus 1.
constexpr u32 k_shared_address_bits = 24;

class SharedMemory {
 public:
  SharedMemory(const Program& program, u32 dynamic_bytes);

  // Throws unless one variable holds those bytes.
  char* locate(u32 address, u32 bytes);

  // Throws if another thread's access conflicts with this one, and nothing orders the two. Volatile
  // accesses count as atomic.
  void note_access(const Warp& warp, u32 lane, const char* place, u32 bytes, Access access,
                   bool is_atomic);

 private:
  // Two readers show any race that only whole-block barriers could have prevented.
  struct Cell {
    Stamp writer;
    std::array<Stamp, 2> readers;
  };

  const Program& m_program;
  Range m_dynamic;
  u32 m_static_start;
  std::vector<char> m_bytes;
  std::vector<Cell> m_cells;
};

}  // namespace simulator
