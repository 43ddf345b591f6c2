// The forward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "moments.cuh"
#include "rowwise/share.cuh"

namespace opkiln {
namespace norm {

// A thread's share of one row, on its way through the passes.
template <bool Centered, class T, class W, int N, int Packs, class Y, class Sum>
class InputRow {
 public:
  OPKILN_DEVICE InputRow(const Forward& call, i64 row)
      : m_call(call),
        m_start(row * call.width),
        m_share(row < call.rows ? call.width : 0, threadIdx.x) {
    load_input(slice<T>(m_share, call.x, m_start), Fusion<T, Sum>());
  }

  OPKILN_DEVICE void prefetch_row(i64 row) const {
    slice<T>(m_share, m_call.x, row * m_call.width).prefetch();
    if (k_is_fused && m_call.residual.data != nullptr) {
      slice<Held>(m_share, m_call.residual, row * m_call.width).prefetch();
    }
  }

  OPKILN_DEVICE void find_statistics() {
    RowMeans<float> row_means(m_call.width);
    if (Centered) {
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
    m_residual = Centered ? moments[Centered] : 0;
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
    const auto weights = optional_slice<W>(m_share, m_call.weight, start);
    const auto biases = optional_slice<W>(m_share, m_call.bias, start);
    const auto output = slice<Y>(m_share, m_call.y, m_start);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      const Pack<W, N> weight = weights.load_or_ones(pack);
      const Pack<W, N> bias = Centered ? biases.load(pack) : Pack<W, N>{};
      // Floats reuse the last pass's deviations, so that x need not stay in registers beside them.
      const float shift = sizeof(Held) == sizeof(float) ? shift_of(pack) : m_rough_mean;
      float y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float deviation = m_x[pack][i] - shift;
        const float offset = m_call.affinity.weight_offset;
        if (Centered) {
          const float factor = k_is_fused ? weight[i] + offset : weight[i];
          y[i] = (deviation * m_rstd - m_residual * m_rstd) * factor + bias[i];
        } else if (k_is_fused) {
          y[i] = deviation * fmaf(weight[i], m_rstd, offset * m_rstd);
        } else {
          y[i] = deviation * m_rstd * weight[i];
        }
      }
      // RMSNorm seldom has a bias, so it pays for one only then.
      if (!Centered && k_is_fused && biases.has(pack)) {
        add_to(y, biases.load(pack));
      }
      output.store(pack, y);
    }
  }

 private:
  using Held = typename Fusion<T, Sum>::Held;
  static constexpr bool k_is_fused = Fusion<T, Sum>::k_is_on;

  OPKILN_DEVICE void load_input(const Slice<T, N, Packs>& input, Fusion<T, void> /*none*/) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      m_x[pack] = input.load(pack);
    }
  }

  // The sum is normalised as it is stored, which is how the backward pass will find it.
  template <class Fused>
  OPKILN_DEVICE void load_input(const Slice<T, N, Packs>& input, Fused /*fused*/) {
    const auto residual = optional_slice<Held>(m_share, m_call.residual, m_start);
    Pack<T, N> x[Packs];
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      x[pack] = input.load(pack);
      m_x[pack] = residual.load(pack);
    }
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      add_to(m_x[pack], x[pack]);
    }
    if (m_call.sum.data != nullptr) {
      const auto sum = slice<Held>(m_share, m_call.sum, m_start);
#pragma unroll
      for (int pack = 0; pack < Packs; ++pack) {
        sum.store(pack, m_x[pack]);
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

// One block for each blockDim.y rows. The grid's y dimension is the sample. It prefetches for the
// block that is `lookahead` rows later, unless that is 0.
template <bool Centered, class T, class W, int N, int Packs, int Threads, class Y = T,
          class Sum = void>
__global__ void __launch_bounds__(Threads, Packs == 1 ? 2 : 1)
    forward(Forward call, int lookahead) {
  i64 index = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  if (Fusion<T, Sum>::k_is_on) {
    const i64 sample_rows = call.affinity.sample_rows;
    index = index < sample_rows ? blockIdx.y * sample_rows + index : call.rows;
  }
  InputRow<Centered, T, W, N, Packs, Y, Sum> row(call, index);
  if (lookahead > 0 && index + lookahead < call.rows) {
    row.prefetch_row(index + lookahead);
  }
  row.find_statistics();
  row.write_statistics(index);
  row.write_output();
}

}  // namespace norm
}  // namespace opkiln
