// The first two kernels hold a row in registers, and rowwise/share.cuh explains their template
// parameters. The other two take any width and float64. All have a block for each blockDim.y rows.
#pragma once

#include "problem.h"
#include "rowwise/chunks.cuh"
#include "rowwise/share.cuh"

namespace opkiln {
namespace softmax {

// It may drop a NaN, which the sum of the row then shows.
struct Larger {
  OPKILN_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  OPKILN_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

OPKILN_DEVICE float minus_infinity() { return bit_cast<float>(0xff800000U); }

OPKILN_DEVICE float power_of_two(float exponent) { return fast_exp2(exponent); }
OPKILN_DEVICE double power_of_two(double exponent) { return exp2(exponent); }

// A row that sees nothing has only -inf, and gives zeros.
template <class Real>
OPKILN_DEVICE Real row_maximum(Real own) {
  Real maximum[1] = {own};
  RowReduction<Real, Larger>()(maximum, minus_infinity());
  return maximum[0] == minus_infinity() ? 0 : maximum[0];
}

template <class Real>
OPKILN_DEVICE Real row_sum(Real own) {
  Real sum[1] = {own};
  RowReduction<Real>()(sum);
  return sum[0];
}

OPKILN_DEVICE i64 own_row() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }

// N bytes of a mask, which are aligned as a pack of that many.
template <int N>
struct MaskPack {
  Pack<u32, N / 4> words = {};

  OPKILN_DEVICE void load(const u8* from) {
    words = load_pack<N / 4>(reinterpret_cast<const u32*>(from));
  }
  OPKILN_DEVICE bool hides(int i) const { return (words[i / 4] & 0xffU << 8 * (i % 4)) != 0; }
};

template <>
struct MaskPack<1> {
  u8 byte = 0;

  OPKILN_DEVICE void load(const u8* from) { byte = *from; }
  OPKILN_DEVICE bool hides(int /*i*/) const { return byte != 0; }
};

// It reads nothing of a causal row's future but the rest of one pack.
template <class T, int N, int Packs>
__global__ void __launch_bounds__(1024, 1) forward(Forward call, int lookahead) {
  const i64 row = own_row();
  const Visibility& visibility = call.visibility;
  const int visible = row < call.rows ? visibility.columns_of(row, call.width) : 0;
  const Share<N, Packs> seen(visible, threadIdx.x);
  Pack<T, N> x[Packs];
  MaskPack<N> masks[Packs];
  const u8* const mask = visibility.mask == nullptr ? nullptr : visibility.mask_of(row);
  const auto scores = slice<T>(seen, call.x, row * call.width);
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    x[pack] = scores.load(pack);
    if (mask != nullptr && seen.has(pack)) {
      masks[pack].load(mask + seen.column(pack));
    }
  }
  if (lookahead > 0 && row + lookahead < call.rows) {
    const Share<N, Packs> later(visibility.columns_of(row + lookahead, call.width), threadIdx.x);
    slice<T>(later, call.x, (row + lookahead) * call.width).prefetch();
  }

  float values[Packs][N];
  float maximum = minus_infinity();
#pragma unroll
  for (int i = 0; i < Packs * N; ++i) {
    const bool is_hidden = seen.column(i / N) + i % N >= visible || masks[i / N].hides(i % N);
    values[i / N][i % N] = is_hidden ? minus_infinity() : call.sign * x[i / N][i % N];
    maximum = Larger()(maximum, values[i / N][i % N]);
  }
  maximum = row_maximum(maximum);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Packs * N; ++i) {
    float& value = values[i / N][i % N];
    value = power_of_two((value - maximum) * float(call.steepness));
    sum += value;
  }
  sum = row_sum(sum);

  const float factor = sum == 0 ? 0 : fast_reciprocal(sum);
  const Share<N, Packs> whole(row < call.rows ? call.width : 0, threadIdx.x);
  const auto y = slice<T>(whole, call.y, row * call.width);
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[pack][i] *= factor;
    }
    y.store(pack, values[pack]);
  }
}

template <class T, int N, int Packs>
__global__ void __launch_bounds__(1024, 1) backward(Backward call, int lookahead) {
  const i64 row = own_row();
  const Share<N, Packs> share(row < call.rows ? call.width : 0, threadIdx.x);
  Pack<T, N> dy[Packs];
  Pack<T, N> y[Packs];
  const auto dy_row = slice<T>(share, call.dy, row * call.width);
  const auto y_row = slice<T>(share, call.y, row * call.width);
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    dy[pack] = dy_row.load(pack);
    y[pack] = y_row.load(pack);
  }
  if (lookahead > 0 && row + lookahead < call.rows) {
    slice<T>(share, call.dy, (row + lookahead) * call.width).prefetch();
    slice<T>(share, call.y, (row + lookahead) * call.width).prefetch();
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Packs * N; ++i) {
    sum += dy[i / N][i % N] * y[i / N][i % N];
  }
  sum = row_sum(sum);
  keep_packed(dy, call.width >> 31);
  keep_packed(y, call.width >> 31);
  const auto dx_row = slice<T>(share, call.dx, row * call.width);
#pragma unroll
  for (int pack = 0; pack < Packs; ++pack) {
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dx[i] = (dy[pack][i] - sum) * y[pack][i] * float(call.scale);
    }
    dx_row.store(pack, dx);
  }
}

// The signed scores of a thread's columns, with -inf for those that are hidden.
template <class Real>
OPKILN_DEVICE Chunk<Real> scores_of(const Forward& call, i64 row, Columns columns) {
  const Visibility& visibility = call.visibility;
  const int visible = visibility.columns_of(row, call.width);
  const u8* const mask = visibility.mask == nullptr ? nullptr : visibility.mask_of(row);
  Chunk<Real> scores = load<Real>(call.x, row * call.width, columns, 0);
#pragma unroll
  for (int i = 0; i < k_chunk; ++i) {
    const int column = columns.number(i);
    const bool is_hidden = column >= visible || (mask != nullptr && mask[column] != 0);
    scores[i] = is_hidden ? minus_infinity() : call.sign * scores[i];
  }
  return scores;
}

// Its passes find the maximum, then the sum, and then write.
template <class Real>
__global__ void __launch_bounds__(k_streaming_threads, 1)
    stream_forward(Forward call, bool aligned) {
  const i64 row = own_row();
  const int width = row < call.rows ? call.width : 0;
  Real maximum = minus_infinity();
  Real sum = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const Real factor = sum == 0 ? 0 : 1 / sum;
    for (int column = 0; column < width; column += blockDim.x * k_chunk) {
      const Columns columns = Columns::from(column, width, aligned);
      Chunk<Real> values = scores_of<Real>(call, row, columns);
#pragma unroll
      for (int i = 0; i < k_chunk; ++i) {
        if (pass == 0) {
          maximum = Larger()(maximum, values[i]);
        } else {
          const Real power = power_of_two((values[i] - maximum) * Real(call.steepness));
          sum += pass == 1 ? power : 0;
          values[i] = power * factor;
        }
      }
      if (pass == 2) {
        store(call.y, row * call.width, columns, values);
      }
    }
    if (pass == 0) {
      maximum = row_maximum(maximum);
    } else if (pass == 1) {
      sum = row_sum(sum);
    }
  }
}

template <class Real>
__global__ void __launch_bounds__(k_streaming_threads, 1)
    stream_backward(Backward call, bool aligned) {
  const i64 row = own_row();
  const int width = row < call.rows ? call.width : 0;
  Real sum = 0;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    for (int column = 0; column < width; column += blockDim.x * k_chunk) {
      const Columns columns = Columns::from(column, width, aligned);
      Chunk<Real> values = load<Real>(call.dy, row * call.width, columns, 0);
      const Chunk<Real> y = load<Real>(call.y, row * call.width, columns, 0);
#pragma unroll
      for (int i = 0; i < k_chunk; ++i) {
        sum += pass == 0 ? values[i] * y[i] : 0;
        values[i] = (values[i] - sum) * y[i] * Real(call.scale);
      }
      if (pass == 1) {
        store(call.dx, row * call.width, columns, values);
      }
    }
    if (pass == 0) {
      sum = row_sum(sum);
    }
  }
}

}  // namespace softmax
}  // namespace opkiln
