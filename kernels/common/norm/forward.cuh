// The forward kernel for rows that fit in registers. share.cuh explains the template parameters.
#pragma once

#include "share.cuh"

namespace opkiln {
namespace norm {

// One block for each blockDim.y rows. Each prefetches for the block that is `lookahead` rows later,
// unless that is 0.
template <bool Centered, class T, class W, int N, int Packs, int Threads>
__global__ void __launch_bounds__(Threads) forward(Forward call, int lookahead) {
  const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 start = row * call.width;
  const Share<N, Packs> share(row < call.rows ? call.width : 0, threadIdx.x);
  RowMeans<float> row_means(call.width);

  Pack<T, N> x[Packs];
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    x[pack] = share.template load<T>(call.x, start, pack);
  }
  if (lookahead > 0 && row + lookahead < call.rows) {
    share.template prefetch_row<T>(call.x, (row + lookahead) * call.width);
  }

  float mean[1] = {};
  if (Centered) {
#pragma unroll
    for (int i = 0; i < Packs * N; ++i) {
      mean[0] += x[i / N][i % N];
    }
    row_means(mean);
    keep_packed(x, Packs > 4 ? call.width >> 31 : 0);
  }

  // The mean of the deviations is what rounding took from the mean.
  float moments[1 + Centered] = {};
#pragma unroll
  for (int i = 0; i < Packs * N; ++i) {
    const float deviation = x[i / N][i % N] - (Centered && share.has(i / N) ? mean[0] : 0);
    moments[0] += deviation * deviation;
    if (Centered) {
      moments[Centered] += deviation;
    }
  }
  row_means(moments);
  keep_packed(x, Packs > 4 ? call.rows >> 63 : 0);
  const float residual = Centered ? moments[Centered] : 0;
  const float rstd = inverse_sqrt(variance_of(moments[0], residual) + float(call.eps));

  if (threadIdx.x == 0 && row < call.rows) {
    if (Centered && call.mean.data != nullptr) {
      static_cast<float*>(call.mean.data)[row] = mean[0] + residual;
    }
    if (call.rstd.data != nullptr) {
      static_cast<float*>(call.rstd.data)[row] = rstd;
    }
  }

#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    const Pack<W, N> weight = share.template load_parameter<W>(call.weight, pack, 1);
    const Pack<W, N> bias =
        share.template load_parameter<W>(Centered ? call.bias : Array{}, pack, 0);
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      y[i] = Centered ? ((x[pack][i] - mean[0]) * rstd - residual * rstd) * weight[i] + bias[i]
                      : x[pack][i] * rstd * weight[i];
    }
    share.template store<T>(call.y, start, pack, y);
  }
}

}  // namespace norm
}  // namespace opkiln
