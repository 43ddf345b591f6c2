// The backward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "column_sums.cuh"
#include "invertible.cuh"
#include "pair.cuh"

namespace opkiln {
namespace norm {

// A thread's share of one row, on its way through the two passes.
template <bool Centered, class T, class W, int N, int Packs, bool FromOutput, class Y, class Sum>
class GradientRow {
 public:
  using Held = typename Fusion<T, Sum>::Held;
  static constexpr bool k_is_fused = Fusion<T, Sum>::k_is_on;
  static constexpr bool k_shifts = Centered && !FromOutput;
  // The saved mean's rounding error shows only beside inputs that are as precise.
  static constexpr bool k_recentres = k_shifts && sizeof(Held) == sizeof(float);
  // The row needs the means of scaled * deviation, scaled and deviation, or the first few.
  static constexpr int k_means = 1 + Centered + k_recentres;

  static OPKILN_DEVICE int kinds(const Backward& call) {
    return Centered || (k_is_fused && call.dbias.data != nullptr) ? 2 : 1;
  }

  OPKILN_DEVICE GradientRow(const Backward& call, i64 row, u32 thread)
      : m_call(call),
        m_start(row * call.width),
        m_share(row < call.rows ? call.width : 0, thread),
        m_weights(
            optional_slice<W>(m_share, call.weight, k_is_fused ? i64(blockIdx.y) * call.width : 0)),
        m_biases(optional_slice<W>(m_share, call.bias, 0)) {
    const auto saved = slice<Held>(m_share, call.saved, m_start);
    const auto dy = slice<Y>(m_share, call.dy, m_start);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      m_saved[pack] = saved.load(pack);
      m_dy[pack] = dy.load(pack);
    }
    m_mean = k_shifts && row < call.rows ? static_cast<const float*>(call.mean.data)[row] : 0;
    m_rstd = row < call.rows ? static_cast<const float*>(call.rstd.data)[row] : 0;
  }

  OPKILN_DEVICE void prefetch_row(i64 row) const {
    slice<Held>(m_share, m_call.saved, row * m_call.width).prefetch();
    slice<Y>(m_share, m_call.dy, row * m_call.width).prefetch();
    if (k_is_fused) {
      optional_slice<Held>(m_share, m_call.dsum, row * m_call.width).prefetch();
    }
    if (k_shifts) {
      prefetch(static_cast<const float*>(m_call.mean.data) + row);
    }
    prefetch(static_cast<const float*>(m_call.rstd.data) + row);
  }

  OPKILN_DEVICE void add_terms(float (&sums)[k_means]) const {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      if (is_past_end(pack)) {
        break;
      }
      const Terms terms = terms_of(pack);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums[0] += terms.scaled[i] * terms.deviation[i];
        if (Centered) {
          sums[Centered] += terms.scaled[i];
        }
        if (k_recentres) {
          sums[2 * k_recentres] += terms.deviation[i];
        }
      }
    }
  }

  template <class Sums>
  OPKILN_DEVICE void finish(const float (&means)[k_means], Sums& column_sums) const {
    const float scale = FromOutput ? 1 : m_rstd;
    const float offset = Centered ? means[Centered] : 0;
    const float residual = k_recentres ? means[2 * k_recentres] : 0;
    const float slope = (k_recentres ? means[0] - residual * offset : means[0]) * scale;
    const auto dsum_row = optional_slice<Held>(m_share, m_call.dsum, m_start);
    const auto dx_row = slice<T>(m_share, m_call.dx, m_start);
    const auto dresidual_row = optional_slice<Held>(m_share, m_call.dresidual, m_start);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      if (is_past_end(pack)) {
        break;
      }
      const Terms terms = terms_of(pack);
      const Pack<Held, N> dsum = k_is_fused ? dsum_row.load(pack) : Pack<Held, N>{};
      float dx[N];
      float dweight[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float normalised = (terms.deviation[i] - residual) * scale;
        dx[i] = (terms.scaled[i] - offset - normalised * slope) * m_rstd;
        dx[i] = k_is_fused ? dx[i] + dsum[i] : dx[i];
        dweight[i] = terms.dy[i] * normalised;
      }
      dx_row.store(pack, dx);
      if (k_is_fused) {
        dresidual_row.store(pack, dx);
      }
      column_sums.add(pack, 0, dweight);
      if (kinds(m_call) == 2) {
        column_sums.add(pack, 1, terms.dy);
      }
    }
  }

 private:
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
    const Pack<Y, N>& dy = m_dy[pack];
    const Pack<W, N> weight = m_weights.load_or_ones(pack);
    const Pack<W, N> bias = Centered && FromOutput ? m_biases.load(pack) : Pack<W, N>{};
    const float shift = !k_recentres || m_share.has(pack) ? m_mean : 0;
    Terms terms;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      terms.dy[i] = dy[i];
      terms.scaled[i] =
          dy[i] * (k_is_fused ? weight[i] + m_call.affinity.weight_offset : weight[i]);
      terms.deviation[i] = FromOutput ? (m_saved[pack][i] - bias[i]) * invert_weight(weight[i])
                                      : m_saved[pack][i] - shift;
    }
    return terms;
  }

  const Backward& m_call;
  i64 m_start;
  Share<N, Packs> m_share;
  Slice<W, N, Packs> m_weights;
  Slice<W, N, Packs> m_biases;
  Pack<Held, N> m_saved[Packs];
  Pack<Y, N> m_dy[Packs];
  float m_mean;
  float m_rstd;
};

// A team of one or two blocks stays resident and strides over the rows, which keeps the partial
// sums few. Each team writes its own to partials[sample][team][kind][column], unless that is null.
// The grid's y dimension is the sample.
template <int TeamSize, class Row, class Means, class Sums>
OPKILN_DEVICE void stride_over_rows(const Backward& call, float* partials, bool prefetches) {
  if (is_closed(call.gate)) {
    return;
  }
  Means row_means(call.width);
  Sums column_sums(Row::kinds(call));
  const u32 thread = blockIdx.x % TeamSize * blockDim.x + threadIdx.x;
  const i64 team = blockIdx.x / TeamSize;
  const int step = gridDim.x / TeamSize * blockDim.y;
  const i64 sample = Row::k_is_fused ? blockIdx.y : 0;
  const i64 end = Row::k_is_fused ? (sample + 1) * call.affinity.sample_rows : call.rows;
  for (i64 first = sample * call.affinity.sample_rows + team * blockDim.y; first < end;
       first += step) {
    const i64 index =
        Row::k_is_fused && first + threadIdx.y >= end ? call.rows : first + threadIdx.y;
    float means[Row::k_means] = {};
    if (TeamSize == 2 && !OPKILN_HAS_PAIRS) {
      Row(call, index, (thread + blockDim.x) % (2 * blockDim.x)).add_terms(means);
    }
    Row row(call, index, thread);
    row.add_terms(means);
    if (prefetches && index + step < end) {
      row.prefetch_row(index + step);
    }
    row_means(means);
    row.finish(means, column_sums);
  }
  if (partials != nullptr) {
    column_sums.write(partials, sample * gridDim.x + team, call.width, thread);
  }
}

template <bool Centered, class T, class W, int N, int Packs, int Kept, int Threads, bool FromOutput,
          class Y = T, class Sum = void>
__global__ void __launch_bounds__(Threads, 1)
    backward(Backward call, float* partials, bool prefetches) {
  using Row = GradientRow<Centered, T, W, N, Packs, FromOutput, Y, Sum>;
  stride_over_rows<1, Row, RowMeans<float>, ColumnSums<N, Packs, Kept>>(call, partials, prefetches);
}

template <bool Centered, class T, class W, int N, int Packs, int Kept, int Threads, bool FromOutput>
__global__ void OPKILN_IN_PAIRS __launch_bounds__(Threads, 1)
    paired_backward(Backward call, float* partials, bool prefetches) {
  using Row = GradientRow<Centered, T, W, N, Packs, FromOutput, T, void>;
  using Means = PairMeans<Row::k_means>;
  stride_over_rows<2, Row, Means, ColumnSums<N, Packs, Kept>>(call, partials, prefetches);
}

}  // namespace norm
}  // namespace opkiln
