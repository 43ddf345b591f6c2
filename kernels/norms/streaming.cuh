// The kernels for every other call: any mix of types, any alignment, any width. They read a row
// once for each pass, mostly from the cache, and look at the types as they run.
#pragma once

#include "chunks.cuh"

namespace opkiln {
namespace norm {

// One block for each blockDim.y rows.
template <bool Centered, class Real>
__global__ void __launch_bounds__(k_streaming_threads) stream_forward(Forward call, bool aligned) {
  const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 start = row * call.width;
  const int width = row < call.rows ? call.width : 0;
  const int span = blockDim.x * k_chunk;
  RowMeans<Real> row_means(call.width);

  // The first pass finds the mean roughly; the second, the variance and the mean's residual.
  Real mean = 0;
  Real residual = 0;
  Real variance = 0;
#pragma unroll 1
  for (int pass = 0; pass < 1 + Centered; ++pass) {
    mean += residual;
    Real moments[2] = {};
    for (int column = 0; column < width; column += span) {
      const Chunk<Real> x = load(call.x, start, Columns::from(column, width, aligned), mean);
#pragma unroll
      for (int i = 0; i < k_chunk; ++i) {
        moments[0] += (x[i] - mean) * (x[i] - mean);
        moments[1] += x[i] - mean;
      }
    }
    row_means(moments);
    residual = Centered ? moments[1] : 0;
    variance = variance_of(moments[0], residual);
  }
  const Real rstd = inverse_sqrt(variance + Real(call.eps));
  if (threadIdx.x == 0 && row < call.rows) {
    store_element(call.mean, row, mean + residual);
    store_element(call.rstd, row, rstd);
  }

  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    Chunk<Real> values = load<Real>(call.x, start, columns, 0);
    const Chunk<Real> weight = load<Real>(call.weight, 0, columns, 1);
    const Chunk<Real> bias = Centered ? load<Real>(call.bias, 0, columns, 0) : Chunk<Real>{};
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] = (values[i] - mean - residual) * rstd * weight[i] + bias[i];
    }
    store(call.y, start, columns, values);
  }
}

// Recovers the normalised values of one row from what the forward pass saved.
template <bool Centered, class Real>
struct Normaliser {
  Real mean = 0;
  Real scale = 1;

  OPKILN_DEVICE Normaliser(const Backward& call, i64 row) {
    if (!call.from_output && row < call.rows) {
      mean = Centered ? load_statistic<Real>(call.mean, row) : 0;
      scale = load_statistic<Real>(call.rstd, row);
    }
  }

  OPKILN_DEVICE Chunk<Real> operator()(const Backward& call, i64 row, Columns columns,
                                       const Chunk<Real>& weight) const {
    Chunk<Real> values = load(call.saved, row * call.width, columns, mean);
    if (call.from_output) {
      const Chunk<Real> bias = Centered ? load<Real>(call.bias, 0, columns, 0) : Chunk<Real>{};
#pragma unroll
      for (int i = 0; i < k_chunk; ++i) {
        values[i] = (values[i] - bias[i]) * invert_weight(weight[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] = (values[i] - mean) * scale;
    }
    return values;
  }
};

// Computes dx, with one block for each blockDim.y rows. It leaves what rounding took from each
// saved mean in `residuals`, unless that is null.
template <bool Centered, class Real>
__global__ void __launch_bounds__(k_streaming_threads)
    stream_backward(Backward call, bool aligned, Real* residuals) {
  const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 start = row * call.width;
  const int width = row < call.rows ? call.width : 0;
  const int span = blockDim.x * k_chunk;
  const Normaliser<Centered, Real> normalise(call, row);

  Real means[3] = {};
  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    const Chunk<Real> weight = load<Real>(call.weight, 0, columns, 1);
    const Chunk<Real> normalised = normalise(call, row, columns, weight);
    const Chunk<Real> dy = load<Real>(call.dy, start, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      means[0] += dy[i] * weight[i] * normalised[i];
      means[1] += dy[i] * weight[i];
      means[2] += normalised[i];
    }
  }
  RowMeans<Real>{call.width}(means);
  if (row >= call.rows) {
    return;
  }
  const Real offset = Centered ? means[1] : 0;
  const Real residual = Centered && !call.from_output ? means[2] : 0;
  const Real slope = means[0] - residual * offset;
  const Real rstd = load_statistic<Real>(call.rstd, row);
  if (threadIdx.x == 0 && residuals != nullptr) {
    residuals[row] = residual;
  }

  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    const Chunk<Real> weight = load<Real>(call.weight, 0, columns, 1);
    const Chunk<Real> normalised = normalise(call, row, columns, weight);
    Chunk<Real> values = load<Real>(call.dy, start, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] = (values[i] * weight[i] - offset - (normalised[i] - residual) * slope) * rstd;
    }
    store(call.dx, start, columns, values);
  }
}

// Sums the parameters' gradients over some of the rows, into partials[blockIdx.y][kind][column].
// The grid's x dimension spans the columns.
template <bool Centered, class Real>
__global__ void __launch_bounds__(k_column_threads)
    stream_columns(Backward call, bool aligned, const Real* residuals, Real* partials) {
  const Columns columns = Columns::from(blockIdx.x * blockDim.x * k_chunk, call.width, aligned);
  const Chunk<Real> weight = load<Real>(call.weight, 0, columns, 1);
  Real sums[(1 + Centered) * k_chunk] = {};
  for (i64 row = blockIdx.y * blockDim.y + threadIdx.y; row < call.rows;
       row += gridDim.y * blockDim.y) {
    const Real residual = Centered ? residuals[row] : 0;
    const Chunk<Real> normalised =
        Normaliser<Centered, Real>(call, row)(call, row, columns, weight);
    const Chunk<Real> dy = load<Real>(call.dy, row * call.width, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      sums[i] += dy[i] * (normalised[i] - residual);
      if (Centered) {
        sums[Centered * k_chunk + i] += dy[i];
      }
    }
  }
  add_across_rows(sums);
#pragma unroll
  for (int i = 0; i < (1 + Centered) * k_chunk; ++i) {
    const int column = columns[i % k_chunk] + (columns.adjacent() ? i % k_chunk : 0);
    if (threadIdx.y == 0 && column < call.width) {
      partials[(i64(blockIdx.y) * (1 + Centered) + i / k_chunk) * call.width + column] = sums[i];
    }
  }
}

// Adds up partials[part][kind][column] in a fixed order. The grid's y dimension is the kind.
template <class Real>
__global__ void add_partials(const Real* partials, int parts, int width, Array dweight,
                             Array dbias) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  Real sum[1] = {};
  for (int first = threadIdx.y * k_parts_in_flight; first < parts && column < width;
       first += blockDim.y * k_parts_in_flight) {
#pragma unroll
    for (int i = 0; i < k_parts_in_flight; ++i) {
      const i64 part = first + i;
      sum[0] += part < parts ? partials[(part * gridDim.y + blockIdx.y) * width + column] : 0;
    }
  }
  add_across_rows(sum);
  if (threadIdx.y == 0 && column < width) {
    store_element(blockIdx.y == 0 ? dweight : dbias, column, sum[0]);
  }
}

}  // namespace norm
}  // namespace opkiln
