// The kernels for every other call: any mix of types, any alignment, any width. They read a row
// once for each pass, mostly from the cache, and look at the types as they run.
#pragma once

#include "invertible.cuh"

namespace opkiln {
namespace norm {

// Where the parameters of a row's sample start.
template <class Call>
OPKILN_DEVICE i64 parameters_start(const Call& call, i64 row) {
  return call.affinity.samples > 1 ? row / call.affinity.sample_rows * call.width : 0;
}

template <class Real, class Call>
OPKILN_DEVICE Chunk<Real> load_weight(const Call& call, i64 start, Columns columns) {
  Chunk<Real> weight = load<Real>(call.weight, start, columns, 1);
#pragma unroll
  for (int i = 0; i < k_chunk; ++i) {
    weight[i] += call.affinity.weight_offset;
  }
  return weight;
}

// One block for each blockDim.y rows.
template <class Real>
__global__ void __launch_bounds__(k_streaming_threads) stream_forward(Forward call, bool aligned) {
  const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 start = row * call.width;
  const int width = row < call.rows ? call.width : 0;
  const int span = blockDim.x * k_chunk;
  const bool centered = call.affinity.centered;
  RowMeans<Real> row_means(call.width);

  // A thread later reads only what it has written here.
  const Array input = call.sum.data != nullptr ? call.sum : call.x;
  for (int column = 0; column < width && call.sum.data != nullptr; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    Chunk<Real> values = load<Real>(call.x, start, columns, 0);
    const Chunk<Real> added = load<Real>(call.residual, start, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] += added[i];
    }
    store(call.sum, start, columns, values);
  }

  // The first pass finds the mean roughly; the second, the variance and the mean's residual.
  Real mean = 0;
  Real residual = 0;
  Real variance = 0;
#pragma unroll 1
  for (int pass = 0; pass < (centered ? 2 : 1); ++pass) {
    mean += residual;
    Real moments[2] = {};
    for (int column = 0; column < width; column += span) {
      const Chunk<Real> x = load(input, start, Columns::from(column, width, aligned), mean);
#pragma unroll
      for (int i = 0; i < k_chunk; ++i) {
        moments[0] += (x[i] - mean) * (x[i] - mean);
        moments[1] += x[i] - mean;
      }
    }
    row_means(moments);
    residual = centered ? moments[1] : 0;
    variance = variance_of(moments[0], residual);
  }
  const Real rstd = inverse_sqrt(variance + Real(call.eps));
  if (threadIdx.x == 0 && row < call.rows) {
    store_element(call.mean, row, mean + residual);
    store_element(call.rstd, row, rstd);
  }

  const i64 parameters = parameters_start(call, row);
  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    Chunk<Real> values = load<Real>(input, start, columns, 0);
    const Chunk<Real> weight = load_weight<Real>(call, parameters, columns);
    const Chunk<Real> bias = load<Real>(call.bias, parameters, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] = (values[i] - mean - residual) * rstd * weight[i] + bias[i];
    }
    store(call.y, start, columns, values);
  }
}

// Recovers the normalised values of one row from what the forward pass saved.
template <class Real>
struct Normaliser {
  Real mean = 0;
  Real scale = 1;

  OPKILN_DEVICE Normaliser(const Backward& call, i64 row) {
    if (!call.from_output && row < call.rows) {
      mean = call.affinity.centered ? load_statistic<Real>(call.mean, row) : 0;
      scale = load_statistic<Real>(call.rstd, row);
    }
  }

  OPKILN_DEVICE Chunk<Real> operator()(const Backward& call, i64 row, Columns columns,
                                       const Chunk<Real>& weight) const {
    Chunk<Real> values = load(call.saved, row * call.width, columns, mean);
    if (call.from_output) {
      const Chunk<Real> bias = load<Real>(call.bias, 0, columns, 0);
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
template <class Real>
__global__ void __launch_bounds__(k_streaming_threads)
    stream_backward(Backward call, bool aligned, Real* residuals) {
  if (is_closed(call.gate)) {
    return;
  }
  const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 start = row * call.width;
  const int width = row < call.rows ? call.width : 0;
  const int span = blockDim.x * k_chunk;
  const Normaliser<Real> normalise(call, row);
  const i64 parameters = parameters_start(call, row);

  Real means[3] = {};
  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    const Chunk<Real> weight = load_weight<Real>(call, parameters, columns);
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
  const Real offset = call.affinity.centered ? means[1] : 0;
  const Real residual = call.affinity.centered && !call.from_output ? means[2] : 0;
  const Real slope = means[0] - residual * offset;
  const Real rstd = load_statistic<Real>(call.rstd, row);
  if (threadIdx.x == 0 && residuals != nullptr) {
    residuals[row] = residual;
  }

  for (int column = 0; column < width; column += span) {
    const Columns columns = Columns::from(column, width, aligned);
    const Chunk<Real> weight = load_weight<Real>(call, parameters, columns);
    const Chunk<Real> normalised = normalise(call, row, columns, weight);
    Chunk<Real> values = load<Real>(call.dy, start, columns, 0);
    const Chunk<Real> dsum = load<Real>(call.dsum, start, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      values[i] =
          (values[i] * weight[i] - offset - (normalised[i] - residual) * slope) * rstd + dsum[i];
    }
    store(call.dx, start, columns, values);
    if (call.dresidual.data != nullptr) {
      store(call.dresidual, start, columns, values);
    }
  }
}

// Sums the parameters' gradients over some of a sample's rows, into
// partials[blockIdx.z][blockIdx.y][kind][column]. The grid's x dimension spans the columns.
template <class Real>
__global__ void __launch_bounds__(k_column_threads)
    stream_columns(Backward call, bool aligned, const Real* residuals, Real* partials) {
  if (is_closed(call.gate)) {
    return;
  }
  const Columns columns = Columns::from(blockIdx.x * blockDim.x * k_chunk, call.width, aligned);
  const Chunk<Real> weight = load_weight<Real>(call, i64(blockIdx.z) * call.width, columns);
  const i64 begin = blockIdx.z * call.affinity.sample_rows;
  Real sums[2 * k_chunk] = {};
  for (i64 row = begin + blockIdx.y * blockDim.y + threadIdx.y;
       row < begin + call.affinity.sample_rows; row += gridDim.y * blockDim.y) {
    const Chunk<Real> normalised = Normaliser<Real>(call, row)(call, row, columns, weight);
    const Chunk<Real> dy = load<Real>(call.dy, row * call.width, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      sums[i] += dy[i] * (normalised[i] - residuals[row]);
      sums[k_chunk + i] += dy[i];
    }
  }
  add_across_rows(sums);
  const i64 part = i64(blockIdx.z) * gridDim.y + blockIdx.y;
#pragma unroll
  for (int i = 0; i < 2 * k_chunk; ++i) {
    const int column = columns.number(i % k_chunk);
    if (threadIdx.y == 0 && column < call.width) {
      partials[(2 * part + i / k_chunk) * call.width + column] = sums[i];
    }
  }
}

// Adds up partials[sample][part][kind][column] in a fixed order. The grid's y dimension is the
// kind, and its z dimension the sample.
template <class Real>
__global__ void add_partials(const Real* partials, int parts, int width, Array dweight, Array dbias,
                             Gate gate) {
  if (is_closed(gate)) {
    return;
  }
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  Real sum[1] = {};
  for (int first = threadIdx.y * k_parts_in_flight; first < parts && column < width;
       first += blockDim.y * k_parts_in_flight) {
#pragma unroll
    for (int i = 0; i < k_parts_in_flight; ++i) {
      const i64 part = i64(blockIdx.z) * parts + first + i;
      sum[0] += first + i < parts ? partials[(part * gridDim.y + blockIdx.y) * width + column] : 0;
    }
  }
  add_across_rows(sum);
  if (threadIdx.y == 0 && column < width) {
    store_element(blockIdx.y == 0 ? dweight : dbias, i64(blockIdx.z) * width + column, sum[0]);
  }
}

}  // namespace norm
}  // namespace opkiln
