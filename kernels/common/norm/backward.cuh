// The backward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "share.cuh"

namespace opkiln {
namespace norm {

// A thread's running sums for the parameters' gradients: `Kinds` for each of its columns. Those of
// its first `Kept` packs are in registers, the others in dynamic shared memory. Only blocks that
// keep all in registers may have several rows.
template <int Kinds, int N, int Packs, int Kept>
class ColumnSums {
 public:
  OPKILN_DEVICE ColumnSums() {
#pragma unroll 1
    for (int slot = 0; slot < (Packs - Kept) * Kinds * N / k_width; ++slot) {
      shared()[slot * k_warp_size] = {};
    }
  }

  OPKILN_DEVICE void add(int pack, int kind, const float (&terms)[N]) {
#pragma unroll
    for (int first = 0; first < N; first += k_width) {
      if (pack < Kept) {
#pragma unroll
        for (int i = first; i < first + k_width; ++i) {
          m_kept[index(pack, kind, i)] += terms[i];
        }
      } else {
        Slot sums = slot(pack, kind, first);
#pragma unroll
        for (int i = 0; i < k_width; ++i) {
          sums.values[i] += terms[first + i];
        }
        slot(pack, kind, first) = sums;
      }
    }
  }

  // Writes the block's totals to partials[blockIdx.x][kind][column].
  OPKILN_DEVICE void write(float* partials, int width) {
    if (Kept == Packs) {
      add_across_rows(m_kept);
    }
    const Share<N, Packs> share(threadIdx.y == 0 ? width : 0);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
#pragma unroll
      for (int kind = 0; kind < Kinds; ++kind) {
        float sums[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[i] = pack < Kept ? m_kept[index(pack, kind, i)] : slot(pack, kind, i)[i % k_width];
        }
        const i64 start = (i64(blockIdx.x) * Kinds + kind) * width;
        share.template store<float>({partials, Type::float32}, start, pack, sums);
      }
    }
  }

 private:
  static constexpr int k_width = N < 4 ? N : 4;
  using Slot = Pack<float, k_width>;

  static OPKILN_DEVICE int index(int pack, int kind, int i) {
    return (pack * Kinds + kind) * N + i;
  }

  // A warp's slots are interleaved, so that it never meets a bank twice.
  static OPKILN_DEVICE Slot* shared() {
    const u32 slots = (Packs - Kept) * Kinds * N / k_width;
    const u32 lane = threadIdx.x % k_warp_size;
    return dynamic_shared<Slot>() + (threadIdx.x - lane) * slots + lane;
  }

  static OPKILN_DEVICE Slot& slot(int pack, int kind, int i) {
    return shared()[index(pack - Kept, kind, i) / k_width * k_warp_size];
  }

  float m_kept[Kept > 0 ? Kept* Kinds* N : 1] = {};
};

// A thread's share of one row, on its way through the two passes.
template <bool Centered, class T, class W, int N, int Packs, int Kept, bool FromOutput>
class GradientRow {
 public:
  OPKILN_DEVICE GradientRow(const Backward& call, i64 row)
      : m_call(call), m_start(row * call.width), m_share(row < call.rows ? call.width : 0) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      m_saved[pack] = m_share.template load<T>(call.saved, m_start, pack);
      if (pack < k_held) {
        m_dy[pack] = m_share.template load<T>(call.dy, m_start, pack);
      }
    }
    m_mean = k_shifts && row < call.rows ? static_cast<const float*>(call.mean.data)[row] : 0;
    m_rstd = row < call.rows ? static_cast<const float*>(call.rstd.data)[row] : 0;
  }

  OPKILN_DEVICE void prefetch_row(i64 row) const {
    m_share.template prefetch_row<T>(m_call.saved, row * m_call.width);
    if (k_held > 0) {
      m_share.template prefetch_row<T>(m_call.dy, row * m_call.width);
    }
    if (k_shifts) {
      prefetch(static_cast<const float*>(m_call.mean.data) + row);
    }
    prefetch(static_cast<const float*>(m_call.rstd.data) + row);
  }

  OPKILN_DEVICE void find_means(RowMeans<float>& row_means) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      if (is_past_end(pack)) {
        break;
      }
      const Terms terms = terms_of(pack);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        m_means[0] += terms.scaled[i] * terms.deviation[i];
        if (Centered) {
          m_means[Centered] += terms.scaled[i];
        }
        if (k_recentres) {
          m_means[2 * k_recentres] += terms.deviation[i];
        }
      }
    }
    row_means(m_means);
    keep_packed(m_saved, m_call.width >> 31);
    keep_packed(m_dy, m_call.width >> 31);
  }

  template <class Sums>
  OPKILN_DEVICE void finish(Sums& column_sums) const {
    const float scale = FromOutput ? 1 : m_rstd;
    const float offset = Centered ? m_means[Centered] : 0;
    const float residual = k_recentres ? m_means[2 * k_recentres] : 0;
    const float slope = (k_recentres ? m_means[0] - residual * offset : m_means[0]) * scale;
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      if (is_past_end(pack)) {
        break;
      }
      const Terms terms = terms_of(pack);
      float dx[N];
      float dweight[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float normalised = (terms.deviation[i] - residual) * scale;
        dx[i] = (terms.scaled[i] - offset - normalised * slope) * m_rstd;
        dweight[i] = terms.dy[i] * normalised;
      }
      m_share.template store<T>(m_call.dx, m_start, pack, dx);
      column_sums.add(pack, 0, dweight);
      if (Centered) {
        column_sums.add(pack, 1, terms.dy);
      }
    }
  }

 private:
  // The saved row, the column sums and dy share 72 registers. The packs of dy that do not fit are
  // read again from the cache.
  static constexpr int k_pack_registers = (N * sizeof(T) + 3) / 4;
  static constexpr int k_held = (72 - Kept * (1 + Centered) * N) / k_pack_registers - Packs;
  static constexpr bool k_shifts = Centered && !FromOutput;
  // The saved mean's rounding error shows only beside inputs that are as precise.
  static constexpr bool k_recentres = k_shifts && sizeof(T) == sizeof(float);

  struct Terms {
    float dy[N];
    float scaled[N];     // dy * weight
    float deviation[N];  // x - mean, or the normalised value itself if it comes from the output
  };

  // A branch after every two packs stops the compiler from hoisting loads until it spills.
  OPKILN_DEVICE bool is_past_end(int pack) const {
    return pack > 0 && pack % 2 == 0 && !m_share.has(pack);
  }

  OPKILN_DEVICE Terms terms_of(int pack) const {
    const Pack<T, N> dy =
        pack < k_held ? m_dy[pack] : m_share.template load<T>(m_call.dy, m_start, pack);
    const Pack<W, N> weight = m_share.template load_parameter<W>(m_call.weight, pack, 1);
    const Pack<W, N> bias =
        m_share.template load_parameter<W>(Centered && FromOutput ? m_call.bias : Array{}, pack, 0);
    const float shift = !k_recentres || m_share.has(pack) ? m_mean : 0;
    Terms terms;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      terms.dy[i] = dy[i];
      terms.scaled[i] = dy[i] * weight[i];
      terms.deviation[i] = FromOutput ? (m_saved[pack][i] - bias[i]) * invert_weight(weight[i])
                                      : m_saved[pack][i] - shift;
    }
    return terms;
  }

  const Backward& m_call;
  i64 m_start;
  Share<N, Packs> m_share;
  Pack<T, N> m_saved[Packs];
  Pack<T, N> m_dy[Packs];
  float m_mean;
  float m_rstd;
  float m_means[1 + Centered + k_recentres] = {};  // Of scaled * deviation, scaled and deviation.
};

// Blocks stay resident and stride over the rows, which keeps the partial sums few. `partials` is
// null if no parameter needs a gradient.
template <bool Centered, class T, class W, int N, int Packs, int Kept, int Threads, bool FromOutput>
__global__ void __launch_bounds__(Threads, 1) backward(Backward call, float* partials) {
  RowMeans<float> row_means(call.width);
  ColumnSums<1 + Centered, N, Packs, Kept> column_sums;
  const int step = gridDim.x * blockDim.y;
  for (i64 first = i64(blockIdx.x) * blockDim.y; first < call.rows; first += step) {
    const i64 index = first + (Kept == Packs ? threadIdx.y : 0);
    GradientRow<Centered, T, W, N, Packs, Kept, FromOutput> row(call, index);
    if (index + step < call.rows) {
      row.prefetch_row(index + step);
    }
    row.find_means(row_means);
    row.finish(column_sums);
  }
  if (partials != nullptr) {
    column_sums.write(partials, call.width);
  }
}

}  // namespace norm
}  // namespace opkiln
