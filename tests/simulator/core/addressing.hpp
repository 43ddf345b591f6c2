// Turns a warp's addresses into host memory, and checks them on the way.
#pragma once

#include "tests/simulator/core/grid.hpp"

namespace simulator {

class Places {
 public:
  // Throws unless each active lane's `bytes` are aligned and within one allocation or variable.
  Places(Warp& warp, ptx::Space space, const Row<u64>& addresses, u32 bytes, Access access);

  // Inactive lanes have some active lane's place, so a load need not tell them apart.
  char* operator[](u32 lane) const { return m_hosts[lane]; }

  Lanes in_shared_memory() const { return m_shared_lanes; }
  Block& block_of(u32 shared_lane) const { return *m_blocks[shared_lane]; }

  // Checks a lane's access for races, if it is to shared memory.
  void note_access(u32 lane, Access access, bool is_atomic) const;

  // Throws if an active lane would read memory that nobody has written. `words` has a bit for
  // each 4 bytes that matter.
  void require_initialised(u32 words = ~0U) const;

 private:
  bool locate_together(u64 lowest, u64 highest, const Row<u64>& addresses, Access access);
  char* locate(u32 lane, ptx::Space space, u64 address, Access access);
  Region& region_holding(u64 address);
  void count_global(Lanes lanes, Access access) const;

  Warp& m_warp;
  u32 m_bytes;
  Row<char*> m_hosts;
  Lanes m_global_lanes = 0;
  Lanes m_shared_lanes = 0;
  Row<Block*> m_blocks;
};

}  // namespace simulator
