#include "tests/simulator/core/warp.hpp"

#include <algorithm>

#include "tests/simulator/core/grid.hpp"

namespace simulator {
namespace {

// Fresh pages would cost more than most blocks take to run.
std::vector<std::vector<CacheLine>>& spare_registers() {
  static auto& spare = *new std::vector<std::vector<CacheLine>>();
  return spare;
}

std::vector<CacheLine> take_registers(u32 bytes) {
  std::vector<CacheLine> lines;
  if (!spare_registers().empty()) {
    lines = std::move(spare_registers().back());
    spare_registers().pop_back();
  }
  lines.resize(std::max<std::size_t>(lines.size(), bytes / sizeof(CacheLine) + 1));
  return lines;
}

Lanes first_lanes(u64 count) { return count >= k_warp_size ? k_all_lanes : (1U << count) - 1; }

template <class Slot>
void blend_lanes(Slot* to, const Row<Slot>& values, Lanes lanes) {
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    const Slot chosen = -Slot{lanes >> lane & 1};
    to[lane] = (values[lane] & chosen) | (to[lane] & ~chosen);
  }
}

}  // namespace

Warp::Warp(Block& home, u32 in_block, u32 in_cluster, u32 cluster_warps)
    : grid(home.cluster.grid),
      block(home),
      number(in_block),
      alive(first_lanes(grid.launch.shape.block.volume() - u64{in_block} * k_warp_size)),
      clock(in_cluster, cluster_warps),
      m_registers(take_registers(grid.program.register_bytes)),
      m_banks{m_registers.data()->bytes, const_cast<char*>(grid.program.constants.data()->bytes)},
      m_local_stride(round_up(grid.program.local_bytes, 16)),
      m_local(std::size_t{k_warp_size} * m_local_stride),
      m_ready{{0, alive}} {
  poison(m_local.data(), m_local.size());
}

Warp::~Warp() { spare_registers().push_back(std::move(m_registers)); }

void Warp::blend(u32* to, const Row<u32>& values) const { blend_lanes(to, values, active); }

void Warp::blend(u64* to, const Row<u64>& values) const { blend_lanes(to, values, active); }

void Warp::set_any(Operand operand, const Row<u64>& values) const {
  if (operand.slot_size == sizeof(u64)) {
    set(operand, values);
  } else {
    Row<u32> narrow;
    std::copy_n(values.begin(), k_warp_size, narrow.begin());
    set(operand, narrow);
  }
}

Row<u64> Warp::get_any(Operand operand) const {
  Row<u64> values;
  if (operand.slot_size == sizeof(u64)) {
    std::copy_n(slots<u64>(operand), k_warp_size, values.begin());
  } else {
    std::copy_n(slots<u32>(operand), k_warp_size, values.begin());
  }
  return values;
}

void Warp::take_earliest_path() {
  m_next = std::ranges::min(m_ready, {}, &Path::index).index;
  m_lanes = 0;
  m_stop = ~0U;
  for (const Path& path : m_ready) {
    if (path.index == m_next) {
      m_lanes |= path.lanes;
    } else {
      m_stop = std::min(m_stop, path.index);
    }
  }
  std::erase_if(m_ready, [&](const Path& path) { return path.index == m_next; });
}

bool Warp::run() {
  m_ready.insert(m_ready.end(), m_yielded.begin(), m_yielded.end());
  m_yielded.clear();
  const bool can_run = !m_ready.empty();
  const Instruction* const code = grid.program.code.data();
  while (!m_ready.empty()) {
    take_earliest_path();
    const u64 threads = std::popcount(m_lanes);
    u64 issued = 0;
    while (m_next < m_stop) {
      const Instruction& instruction = code[m_next++];
      issued += instruction.is_counted ? 1 : 0;
      active = instruction.is_guarded ? m_lanes & predicate(instruction.guard) : m_lanes;
      if (active != 0) {
        instruction.execute(*this, instruction);
      }
    }
    grid.launch.counts.warp_instructions += issued;
    grid.launch.counts.thread_instructions += issued * threads;
    if (m_lanes != 0) {
      m_ready.push_back({m_next, m_lanes});
    }
  }
  return can_run;
}

u32 Warp::some_index() const { return m_yielded.empty() ? index() : m_yielded[0].index; }

void Warp::jump(u32 target) {
  if (active == m_lanes) {
    m_next = target;
  } else {
    suspend();
    resume({target, active});
  }
}

void Warp::suspend() {
  m_lanes &= ~active;
  m_stop = 0;
}

void Warp::resume(Path path) {
  m_ready.push_back(path);
  m_stop = 0;
}

void Warp::yield(u32 target) {
  suspend();
  m_yielded.push_back({target, active});
}

}  // namespace simulator
