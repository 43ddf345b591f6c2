// The forward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "moments.cuh"
#include "rowwise/share.cuh"

namespace opkiln {
namespace norm {

// A thread's share of one row, on its way through the passes.
template <bool Centered, class T, class W, int N, int Packs, class Sum = void>
class InputRow {
 public:
  OPKILN_DEVICE InputRow(const Forward& call, i64 row)
      : m_call(call),
        m_start(row * call.width),
        m_share(row < call.rows ? call.width : 0, threadIdx.x) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      m_x[pack] = m_share.template load<Held>(k_is_fused ? call.residual : call.x, m_start, pack,
                                              !k_is_fused || call.residual.data != nullptr);
    }
    if (k_is_fused) {
      add_input();
    }
  }

  OPKILN_DEVICE void prefetch_row(i64 row) const {
    m_share.template prefetch_row<T>(m_call.x, row * m_call.width);
    if (k_is_fused && m_call.residual.data != nullptr) {
      m_share.template prefetch_row<Held>(m_call.residual, row * m_call.width);
    }
  }

  OPKILN_DEVICE void find_statistics() {
    RowMeans<float> row_means(m_call.width);
    if (is_centered()) {
      float sum[1] = {};
#pragma unroll
      for (int i = 0; i < Packs * N; ++i) {
        sum[0] += m_x[i / N][i % N];
      }
      row_means(sum);
      m_rough_mean = sum[0];
      keep_packed(m_x, Packs == 8 ? m_call.width >> 31 : 0);
    }

    float moments[1 + Centered] = {};
#pragma unroll
    for (int i = 0; i < Packs * N; ++i) {
      const float deviation = m_x[i / N][i % N] - shift_of(i / N);
      moments[0] += deviation * deviation;
      if (Centered) {
        moments[Centered] += deviation;
      }
    }
    row_means(moments);
    keep_packed(m_x, Packs == 8 ? m_call.rows >> 63 : 0);
    m_residual = is_centered() ? moments[Centered] : 0;
    m_rstd = inverse_sqrt(variance_of(moments[0], m_residual) + float(m_call.eps));
  }

  OPKILN_DEVICE void write_statistics(i64 row) const {
    if (threadIdx.x == 0 && row < m_call.rows) {
      if (Centered && m_call.mean.data != nullptr) {
        static_cast<float*>(m_call.mean.data)[row] = m_rough_mean + m_residual;
      }
      if (m_call.rstd.data != nullptr) {
        static_cast<float*>(m_call.rstd.data)[row] = m_rstd;
      }
    }
  }

  OPKILN_DEVICE void write_output() const {
    const i64 start = k_is_fused ? i64(blockIdx.y) * m_call.width : 0;
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      const Pack<W, N> weight = m_share.template load_parameter<W>(m_call.weight, pack, 1, start);
      const Pack<W, N> bias =
          m_share.template load_parameter<W>(Centered ? m_call.bias : Array{}, pack, 0, start);
      // Floats reuse the last pass's deviations, so that x need not stay in registers beside them.
      const float shift = sizeof(Held) == sizeof(float) ? shift_of(pack) : m_rough_mean;
      float y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float deviation = m_x[pack][i] - shift;
        const float factor = k_is_fused ? weight[i] + m_call.affinity.weight_offset : weight[i];
        y[i] = Centered ? (deviation * m_rstd - m_residual * m_rstd) * factor + bias[i]
                        : deviation * m_rstd * factor;
      }
      m_share.template store<T>(m_call.y, m_start, pack, y);
    }
  }

 private:
  using Held = typename Fusion<T, Sum>::Held;
  static constexpr bool k_is_fused = Fusion<T, Sum>::k_is_on;

  OPKILN_DEVICE bool is_centered() const {
    return k_is_fused ? m_call.affinity.centered : Centered;
  }

  // The sum is normalised as it is stored, which is how the backward pass will find it.
  OPKILN_DEVICE void add_input() {
    Pack<T, N> x[Packs];
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      x[pack] = m_share.template load<T>(m_call.x, m_start, pack);
    }
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      float sum[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sum[i] = x[pack][i] + m_x[pack][i];
      }
      m_x[pack].assign(sum);
      if (m_call.sum.data != nullptr) {
        m_share.template store<Held>(m_call.sum, m_start, pack, sum);
      }
    }
  }

  // Packs past the row's end must not deviate.
  OPKILN_DEVICE float shift_of(int pack) const {
    return Centered && m_share.has(pack) ? m_rough_mean : 0;
  }

  const Forward& m_call;
  i64 m_start;
  Share<N, Packs> m_share;
  Pack<Held, N> m_x[Packs];
  float m_rough_mean = 0;
  float m_residual = 0;  // The mean of the deviations, which is what rounding took from the mean.
  float m_rstd = 0;
};

// It prefetches for the block that is `lookahead` rows later, unless that is 0.
template <class Row>
OPKILN_DEVICE void normalise_row(const Forward& call, i64 index, int lookahead) {
  Row row(call, index);
  if (lookahead > 0 && index + lookahead < call.rows) {
    row.prefetch_row(index + lookahead);
  }
  row.find_statistics();
  row.write_statistics(index);
  row.write_output();
}

// One block for each blockDim.y rows.
template <bool Centered, class T, class W, int N, int Packs, int Threads>
__global__ void __launch_bounds__(Threads, Packs == 1 ? 2 : 1)
    forward(Forward call, int lookahead) {
  const i64 index = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  normalise_row<InputRow<Centered, T, W, N, Packs>>(call, index, lookahead);
}

// The grid's y dimension is the sample. It serves both norms, which keeps the variants few.
template <class T, class W, int N, int Packs, int Threads, class Sum>
__global__ void __launch_bounds__(Threads, 1) fused_forward(Forward call, int lookahead) {
  const i64 within = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 sample_rows = call.affinity.sample_rows;
  normalise_row<InputRow<true, T, W, N, Packs, Sum>>(
      call, within < sample_rows ? blockIdx.y * sample_rows + within : call.rows, lookahead);
}

}  // namespace norm
}  // namespace opkiln
