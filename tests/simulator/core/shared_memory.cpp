#include "tests/simulator/core/shared_memory.hpp"

#include "tests/simulator/core/grid.hpp"

namespace simulator {
namespace {

void check_order(const Warp& warp, const Stamp& now, Access access, const Stamp& earlier,
                 const char* its_kind) {
  if (warp.clock.follows(earlier, now.lane) || (now.is_atomic && earlier.is_atomic)) {
    return;
  }
  const u32 thread = earlier.warp % warp.block.warps.size() * k_warp_size + earlier.lane;
  fail(CUDA_ERROR_LAUNCH_FAILED,
       "a race in shared memory: no barrier lies between this {} and the {} of thread {} by {}",
       name_of(access), its_kind, warp.grid.launch.shape.block.element(thread).text(),
       warp.grid.program.describe(earlier.instruction));
}

u64 span_of_variables(const Program& program) {
  const std::vector<Range>& variables = program.shared_variables;
  return variables.empty() ? 0 : round_up(variables.back().end - k_static_shared_address, 16);
}

}  // namespace

SharedMemory::SharedMemory(const Program& program, u32 dynamic_bytes)
    : m_program(program),
      m_dynamic{k_dynamic_shared_address, k_dynamic_shared_address + dynamic_bytes},
      m_static_start(round_up(dynamic_bytes, 16)),
      m_bytes(m_static_start + span_of_variables(program)) {
  poison(m_bytes.data(), m_bytes.size());
}

char* SharedMemory::locate(u32 address, u32 bytes) {
  if (m_dynamic.holds(address, bytes)) {
    return &m_bytes[address - m_dynamic.begin];
  }
  Range nearest = m_dynamic;
  for (const Range& variable : m_program.shared_variables) {
    if (variable.holds(address, bytes)) {
      return &m_bytes[m_static_start + address - k_static_shared_address];
    }
    nearest = address + 16 >= variable.begin ? variable : nearest;
  }
  fail(CUDA_ERROR_ILLEGAL_ADDRESS, "{} bytes at offset {} from {} bytes of shared memory", bytes,
       static_cast<i64>(address - nearest.begin), nearest.size());
}

void SharedMemory::note_access(const Warp& warp, u32 lane, const char* place, u32 bytes,
                               Access access, bool is_atomic) {
  const int shift = std::countr_zero(m_program.narrowest_shared_access);
  if (m_cells.empty()) {
    m_cells.resize(m_bytes.size() >> shift);
  }
  const Stamp now = warp.clock.stamp(lane, warp.index(), is_atomic);
  Cell* const first = &m_cells[(place - m_bytes.data()) >> shift];
  for (Cell* cell = first; cell < first + (bytes >> shift); ++cell) {
    check_order(warp, now, access, cell->writer, "write");
    auto& [kept, other] = cell->readers;
    if (access != Access::read) {
      check_order(warp, now, access, kept, "read");
      check_order(warp, now, access, other, "read");
      *cell = {.writer = now};
    } else if (warp.clock.follows(kept, lane)) {
      kept = now;
    } else if (kept.warp != now.warp || other.warp == now.warp || warp.clock.follows(other, lane)) {
      other = now;
    }
  }
}

}  // namespace simulator
