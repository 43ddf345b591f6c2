// A thread's running sums for the parameters' gradients: one or two kinds for each of its columns.
// Those of its first `Kept` packs are in registers, and the others in dynamic shared memory.
#pragma once

#include "problem.h"
#include "rowwise/share.cuh"

namespace opkiln {
namespace norm {

template <int N, int Packs, int Kept>
class ColumnSums {
 public:
  // The slots follow the memory that add_across_rows takes. Those of a warp are interleaved, so
  // that it never meets a bank twice.
  OPKILN_DEVICE explicit ColumnSums(int kinds) : m_kinds(kinds) {
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
    const u32 lane = thread % k_warp_size;
    const u32 reserved = blockDim.y / 2 * blockDim.x * (N / k_width);
    m_slots = dynamic_shared<Slot>() + reserved + (thread - lane) * kinds * k_slots + lane;
#pragma unroll 1
    for (int i = 0; i < kinds * k_slots; ++i) {
      m_slots[i * k_warp_size] = {};
    }
  }

  OPKILN_DEVICE void add(int pack, int kind, const float (&terms)[N]) {
#pragma unroll
    for (int first = 0; first < N; first += k_width) {
      Slot sums = get(pack, kind, first);
#pragma unroll
      for (int i = 0; i < k_width; ++i) {
        sums.values[i] += terms[first + i];
      }
      if (pack < Kept) {
        m_kept[kind][index(pack, first)] = sums;
      } else {
        slot(pack, kind, first) = sums;
      }
    }
  }

  // Writes the block's totals to partials[team][kind][column]. `thread` is as for Share.
  OPKILN_DEVICE void write(float* partials, i64 team, int width, u32 thread) const {
    const Share<N, Packs> share(threadIdx.y == 0 ? width : 0, thread);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
#pragma unroll
      for (int kind = 0; kind < 2 && kind < m_kinds; ++kind) {
        float sums[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[i] = get(pack, kind, i)[i % k_width];
        }
        add_across_rows(sums);
        slice<float>(share, {partials}, (team * m_kinds + kind) * width).store(pack, sums);
      }
    }
  }

 private:
  static constexpr int k_width = N < 4 ? N : 4;
  static constexpr int k_slots = (Packs - Kept) * N / k_width;  // Of each kind.
  using Slot = Pack<float, k_width>;

  static OPKILN_DEVICE int index(int pack, int i) { return (pack * N + i) / k_width; }

  OPKILN_DEVICE Slot& slot(int pack, int kind, int i) const {
    return m_slots[(kind * k_slots + index(pack - Kept, i)) * k_warp_size];
  }

  OPKILN_DEVICE Slot get(int pack, int kind, int i) const {
    if (pack < Kept) {
      return m_kept[kind][index(pack, i)];
    }
    return slot(pack, kind, i);
  }

  int m_kinds;
  Slot m_kept[2][Kept * N / k_width] = {};
  Slot* m_slots;
};

}  // namespace norm
}  // namespace opkiln
