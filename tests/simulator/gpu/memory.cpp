#include "tests/simulator/gpu/memory.hpp"

#include <sys/mman.h>

namespace simulator {
namespace {

constexpr u64 k_page_size = 4096;

// Of ranges in rising order, the one that `address` is in or nearest to.
template <class Map, class RangeOf>
std::optional<Range> nearest(const Map& map, u64 address, const RangeOf& range_of) {
  const auto above = map.upper_bound(address);
  std::optional<Range> found;
  if (above != map.begin()) {
    found = range_of(*std::prev(above));
  }
  if (above != map.end() &&
      (!found || (address > found->end && above->first - address < address - found->end))) {
    found = range_of(*above);
  }
  return found;
}

std::string describe_stray(Range access, Range around) {
  return fmt::format("out of bounds: {} bytes at offset {} from {} bytes", access.size(),
                     static_cast<i64>(access.begin - around.begin), around.size());
}

}  // namespace

Memory::Memory() {
  void* start = mmap(nullptr, 2 * k_host_view_offset, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED && mprotect(static_cast<char*>(start) + k_host_view_offset,
                                          k_host_view_offset, PROT_READ | PROT_WRITE) == 0,
          CUDA_ERROR_OUT_OF_MEMORY, "the simulator cannot reserve its address space");
  m_next = reinterpret_cast<u64>(start);
  m_arena = {m_next, m_next + k_host_view_offset};
}

u64 Memory::find_room(u64 bytes) {
  for (const u64 start : {m_next, m_arena.begin}) {
    u64 address = start + k_page_size;
    for (auto next = m_allocations.lower_bound(start);
         next != m_allocations.end() && next->first < address + bytes + k_page_size; ++next) {
      address = round_up(next->second.range.end, k_page_size) + k_page_size;
    }
    if (m_arena.holds(address, bytes + k_page_size)) {
      m_next = round_up(address + bytes, k_page_size);
      return address;
    }
  }
  fail(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
}

Allocation& Memory::allocate(const Gpu& gpu, u64 bytes) {
  require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "cannot allocate 0 bytes");
  require(bytes <= gpu.memory_bytes - bytes_in_use(gpu), CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  const u64 address = find_room(bytes);
  m_bytes_in_use[gpu.index] += bytes;
  return m_allocations[address] = {.range = {address, address + bytes}, .gpu = &gpu};
}

void Memory::pin(void* memory, u64 bytes) {
  const auto address = reinterpret_cast<u64>(memory);
  require(holding(address) == nullptr, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
          "the memory is pinned already");
  m_allocations[address] = {.range = {address, address + bytes}};
}

void Memory::release(u64 address) {
  const auto found = m_allocations.find(address);
  require(found != m_allocations.end(), CUDA_ERROR_INVALID_VALUE,
          "{:#x} is not the start of an allocation", address);
  if (const Allocation& allocation = found->second; allocation.gpu != nullptr) {
    m_bytes_in_use[allocation.gpu->index] -= allocation.range.size();
    madvise(allocation.host(address), round_up(allocation.range.size(), k_page_size),
            MADV_DONTNEED);
    pieces.erase(pieces.lower_bound(address), pieces.lower_bound(allocation.range.end));
  }
  m_allocations.erase(found);
}

Allocation* Memory::holding(u64 address) {
  const auto above = m_allocations.upper_bound(address);
  Allocation* below = above == m_allocations.begin() ? nullptr : &std::prev(above)->second;
  return below != nullptr && address < below->range.end ? below : nullptr;
}

void Memory::report_stray(Range range, CUresult code) const {
  const std::optional<Range> around =
      nearest(m_allocations, range.begin, [](const auto& entry) { return entry.second.range; });
  const bool is_near =
      around &&
      Range{around->begin - k_page_size / 2, around->end + k_page_size / 2}.overlaps(range);
  require(is_near, code, "{:#x} is not allocated device memory", range.begin);
  fail(code, "{} of global memory", describe_stray(range, *around));
}

Allocation& Memory::require_holding(Range range, CUresult code) {
  Allocation* allocation = holding(range.begin);
  if (allocation == nullptr || !allocation->range.holds(range.begin, range.size())) {
    report_stray(range, code);
  }
  return *allocation;
}

Region Memory::region_for(const Gpu& gpu, Range range, const Pieces& live) {
  const Allocation& allocation = require_holding(range, CUDA_ERROR_ILLEGAL_ADDRESS);
  Range bounds = allocation.range;
  if (allocation.gpu != nullptr && allocation.gpu != &gpu) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "{} on GPU {}", describe_stray(range, bounds),
         allocation.gpu->index);
  }
  if (allocation.is_divided) {
    bounds = nearest(live, range.begin, [](const auto& piece) {
               return Range{piece.first, piece.second};
             }).value_or(Range{});
    if (!bounds.holds(range.begin, range.size())) {
      fail(CUDA_ERROR_ILLEGAL_ADDRESS, "{} of the nearest tensor that torch has not freed",
           describe_stray(range, bounds));
    }
  }
  return {.range = bounds, .host = allocation.host(bounds.begin)};
}

}  // namespace simulator
