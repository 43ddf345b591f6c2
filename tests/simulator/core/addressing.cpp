#include "tests/simulator/core/addressing.hpp"

#include <algorithm>

namespace simulator {
namespace {

using ptx::Space;

constexpr u64 k_sector_bytes = 32;

void extend(Range& range, u64 begin, u64 end) {
  range = {std::min(range.begin, begin), std::max(range.end, end)};
}

// The space that a generic address is in. It becomes an address of that space.
Space resolve_generic(u64& address) {
  const u64 window = address & -k_window_size;
  if (window == k_shared_window || window == k_local_window) {
    address -= window;
    return window == k_shared_window ? Space::shared : Space::local;
  }
  return window == k_param_window ? Space::param : Space::global;
}

Block& block_at(Warp& warp, u64 address) {
  const u64 tag = address >> k_shared_address_bits;
  std::deque<Block>& blocks = warp.block.cluster.blocks;
  require(tag <= blocks.size(), CUDA_ERROR_ILLEGAL_ADDRESS,
          "{:#x} is not in the shared memory of this cluster", address);
  Block& block = tag == 0 ? warp.block : blocks[tag - 1];
  require(!block.has_ended(), CUDA_ERROR_LAUNCH_FAILED,
          "block {} has ended, and its shared memory is gone", block.rank);
  return block;
}

}  // namespace

Places::Places(Warp& warp, Space space, const Row<u64>& addresses, u32 bytes, Access access)
    : m_warp(warp), m_bytes(bytes) {
  const u32 first = std::countr_zero(warp.active);
  Row<u64> filled;
  u64 lowest = ~u64{0};
  u64 highest = 0;
  u64 all_bits = 0;
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    filled[lane] = has_lane(warp.active, lane) ? addresses[lane] : addresses[first];
    lowest = std::min(lowest, filled[lane]);
    highest = std::max(highest, filled[lane]);
    all_bits |= filled[lane];
  }
  const bool is_global = space <= Space::global && highest < k_window_size;
  if (!is_global || all_bits % bytes != 0 || !locate_together(lowest, highest, filled, access)) {
    for_each_lane(warp.active,
                  [&](u32 lane) { m_hosts[lane] = locate(lane, space, addresses[lane], access); });
    for_each_lane(~warp.active, [&](u32 lane) { m_hosts[lane] = m_hosts[first]; });
  }
  count_global(m_global_lanes, access);
  warp.grid.launch.counts.shared_bytes += u64{bytes} * std::popcount(m_shared_lanes);
}

bool Places::locate_together(u64 lowest, u64 highest, const Row<u64>& addresses, Access access) {
  Region* region = m_warp.grid.last_regions[m_warp.index()];
  if (region == nullptr || !region->range.holds(lowest, highest - lowest + m_bytes)) {
    return false;
  }
  extend(region->touched[static_cast<u8>(access)], lowest, highest + m_bytes);
  char* const host = region->host;
  const u64 begin = region->range.begin;
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    m_hosts[lane] = host + (addresses[lane] - begin);
  }
  m_global_lanes = m_warp.active;
  return true;
}

Region& Places::region_holding(u64 address) {
  Region*& last = m_warp.grid.last_regions[m_warp.index()];
  if (last == nullptr || !last->range.holds(address, m_bytes)) {
    Launch& launch = m_warp.grid.launch;
    const Region found = launch.find_region(address, m_bytes);
    last = &launch.regions.emplace(found.range.begin, found).first->second;
  }
  return *last;
}

char* Places::locate(u32 lane, Space space, u64 address, Access access) {
  m_warp.current_lane = lane;
  require(address % m_bytes == 0, CUDA_ERROR_MISALIGNED_ADDRESS,
          "{:#x} is not aligned for a {} of {} bytes", address, name_of(access), m_bytes);
  space = space == Space::generic ? resolve_generic(address) : space;
  if (space == Space::global) {
    Region& region = region_holding(address);
    extend(region.touched[static_cast<u8>(access)], address, address + m_bytes);
    m_global_lanes |= 1U << lane;
    return region.host + (address - region.range.begin);
  }
  if (space == Space::shared) {
    m_shared_lanes |= 1U << lane;
    m_blocks[lane] = &block_at(m_warp, address);
    return m_blocks[lane]->shared.locate(address % (1U << k_shared_address_bits), m_bytes);
  }
  // The parameters of other functions than the kernel are in local memory.
  if (space == Space::param && address >= k_param_window) {
    const std::string_view all = m_warp.grid.launch.parameters;
    require(access == Access::read && Range{0, all.size()}.holds(address - k_param_window, m_bytes),
            CUDA_ERROR_ILLEGAL_ADDRESS, "a {} at offset {} from {} bytes of parameters",
            name_of(access), address - k_param_window, all.size());
    return const_cast<char*>(all.data()) + (address - k_param_window);
  }
  const u32 size = m_warp.grid.program.local_bytes;
  require(Range{0, size}.holds(address, m_bytes), CUDA_ERROR_ILLEGAL_ADDRESS,
          "{} bytes at offset {} from {} bytes of local memory", m_bytes, static_cast<i64>(address),
          size);
  return m_warp.local_memory(lane) + address;
}

void Places::count_global(Lanes lanes, Access access) const {
  Launch& launch = m_warp.grid.launch;
  const u64 bytes = u64{m_bytes} * std::popcount(lanes);
  launch.counts.loaded_bytes += access != Access::write ? bytes : 0;
  launch.counts.stored_bytes += access != Access::read ? bytes : 0;
  if (launch.counts_sectors) {
    Row<u64> sectors;
    auto* end = sectors.begin();
    for_each_lane(
        lanes, [&](u32 lane) { *end++ = reinterpret_cast<u64>(m_hosts[lane]) / k_sector_bytes; });
    std::sort(sectors.begin(), end);
    launch.counts.sectors += std::unique(sectors.begin(), end) - sectors.begin();
  }
}

void Places::note_access(u32 lane, Access access, bool is_atomic) const {
  if (has_lane(m_shared_lanes, lane) && m_warp.grid.launch.checks.races) {
    m_warp.current_lane = lane;
    m_blocks[lane]->shared.note_access(m_warp, lane, m_hosts[lane], m_bytes, access, is_atomic);
  }
}

// Compilers copy the padding of local structs, and a single byte can equal poison by chance.
void Places::require_initialised(u32 words) const {
  if (!m_warp.grid.launch.checks.uninitialised || m_bytes == 1) {
    return;
  }
  for_each_lane(m_global_lanes | m_shared_lanes, [&](u32 lane) {
    const char* first = m_hosts[lane] - reinterpret_cast<u64>(m_hosts[lane]) % sizeof k_poison;
    for (u32 at = 0; at < m_bytes; at += sizeof k_poison) {
      if (load<u32>(first + at) == k_poison && (words >> at / 4 & 1) != 0) [[unlikely]] {
        m_warp.current_lane = lane;
        fail(CUDA_ERROR_LAUNCH_FAILED, "a read of uninitialised {} memory",
             has_lane(m_shared_lanes, lane) ? "shared" : "global");
      }
    }
  });
}

}  // namespace simulator
