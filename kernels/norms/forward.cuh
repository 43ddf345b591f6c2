// The forward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "share.cuh"

namespace opkiln {
namespace norm {

// Left alone, the compiler keeps 16-bit values widened from one pass to the next, and eight packs
// would spill. Mixing in a zero that it cannot foresee makes it widen them again.
template <class T>
OPKILN_DEVICE void keep_packed(Pack<T, 8> (&packs)[8], u32 zero) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    packs[i / 4].pairs[i % 4] ^= zero;
  }
}

template <class Packs>
OPKILN_DEVICE void keep_packed(Packs& /*packs*/, u32 /*zero*/) {}

// A thread's share of one row, on its way through the passes.
template <bool Centered, class T, class W, int N, int Packs>
class InputRow {
 public:
  OPKILN_DEVICE InputRow(const Forward& call, i64 row)
      : m_call(call),
        m_start(row * call.width),
        m_share(row < call.rows ? call.width : 0, threadIdx.x) {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      m_x[pack] = m_share.template load<T>(call.x, m_start, pack);
    }
  }

  OPKILN_DEVICE void prefetch_row(i64 row) const {
    m_share.template prefetch_row<T>(m_call.x, row * m_call.width);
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
      keep_packed(m_x, m_call.width >> 31);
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
    keep_packed(m_x, m_call.rows >> 63);
    m_residual = Centered ? moments[Centered] : 0;
    m_rstd = inverse_sqrt(variance_of(moments[0], m_residual) + float(m_call.eps));
  }

  OPKILN_DEVICE float mean() const { return m_rough_mean + m_residual; }
  OPKILN_DEVICE float rstd() const { return m_rstd; }

  OPKILN_DEVICE void write_output() const {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      const Pack<W, N> weight = m_share.template load_parameter<W>(m_call.weight, pack, 1);
      const Pack<W, N> bias =
          m_share.template load_parameter<W>(Centered ? m_call.bias : Array{}, pack, 0);
      // Floats reuse the last pass's deviations, so that x need not stay in registers beside them.
      const float shift = sizeof(T) == sizeof(float) ? shift_of(pack) : m_rough_mean;
      float y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float deviation = m_x[pack][i] - shift;
        y[i] = Centered ? (deviation * m_rstd - m_residual * m_rstd) * weight[i] + bias[i]
                        : deviation * m_rstd * weight[i];
      }
      m_share.template store<T>(m_call.y, m_start, pack, y);
    }
  }

 private:
  // Packs past the row's end must not deviate.
  OPKILN_DEVICE float shift_of(int pack) const {
    return Centered && m_share.has(pack) ? m_rough_mean : 0;
  }

  const Forward& m_call;
  i64 m_start;
  Share<N, Packs> m_share;
  Pack<T, N> m_x[Packs];
  float m_rough_mean = 0;
  float m_residual = 0;  // The mean of the deviations, which is what rounding took from the mean.
  float m_rstd = 0;
};

// One block for each blockDim.y rows. Each prefetches for the block that is `lookahead` rows later,
// unless that is 0.
template <bool Centered, class T, class W, int N, int Packs, int Threads>
__global__ void __launch_bounds__(Threads, Packs == 1 ? 2 : 1)
    forward(Forward call, int lookahead) {
  const i64 index = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  InputRow<Centered, T, W, N, Packs> row(call, index);
  if (lookahead > 0 && index + lookahead < call.rows) {
    row.prefetch_row(index + lookahead);
  }
  row.find_statistics();
  if (threadIdx.x == 0 && index < call.rows) {
    if (Centered && call.mean.data != nullptr) {
      static_cast<float*>(call.mean.data)[index] = row.mean();
    }
    if (call.rstd.data != nullptr) {
      static_cast<float*>(call.rstd.data)[index] = row.rstd();
    }
  }
  row.write_output();
}

}  // namespace norm
}  // namespace opkiln
