// Sums within a block. Its x dimension spans one row, as a power of two up to a warp or as whole
// warps; its y dimension, a power of two, counts the rows that it has in hand.
#pragma once

#include "device.cuh"
#include "problem.h"

namespace opkiln {
namespace norm {

OPKILN_DEVICE float inverse_sqrt(float value) { return fast_rsqrt(value); }
OPKILN_DEVICE double inverse_sqrt(double value) { return 1 / sqrt(value); }

OPKILN_DEVICE float invert_weight(float weight) {
  const bool tiny = weight < k_min_invertible_weight && weight > -k_min_invertible_weight;
  return tiny ? 0 : fast_reciprocal(weight);
}

OPKILN_DEVICE double invert_weight(double weight) {
  return weight < k_min_invertible_weight && weight > -k_min_invertible_weight ? 0 : 1 / weight;
}

// Rounding can take the difference below zero. A NaN passes through.
template <class Real>
OPKILN_DEVICE Real variance_of(Real mean_square, Real mean) {
  const Real variance = mean_square - mean * mean;
  return variance < 0 ? 0 : variance;
}

// Replaces each of a thread's sums by the mean over its row. The whole block must call it.
template <class Real>
class RowMeans {
 public:
  OPKILN_DEVICE explicit RowMeans(int width) : m_inverse_width(Real(1) / width) {}

  template <int Count>
  OPKILN_DEVICE void operator()(Real (&sums)[Count]) {
    if (blockDim.x < k_warp_size) {
#pragma unroll 1
      for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
        add_lane(sums, distance);
      }
    } else {
      add_warp(sums);
    }
    if (blockDim.x > k_warp_size) {
      gather_warps(sums);
      add_warp(sums);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] *= m_inverse_width;
    }
  }

 private:
  template <int Count>
  static OPKILN_DEVICE void add_lane(Real (&sums)[Count], int distance) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] += __shfl_xor_sync(0xffffffff, sums[i], distance);
    }
  }

  template <int Count>
  static OPKILN_DEVICE void add_warp(Real (&sums)[Count]) {
#pragma unroll
    for (int distance = k_warp_size / 2; distance > 0; distance /= 2) {
      add_lane(sums, distance);
    }
  }

  // Gives lane i the sums of the row's warp i. Calls take turns at two buffers, so that one
  // barrier is enough.
  template <int Count>
  OPKILN_DEVICE void gather_warps(Real (&sums)[Count]) {
    __shared__ Real buffers[2][Count][k_warp_size];
    const u32 warps = blockDim.x / k_warp_size;
    const u32 first_warp = threadIdx.y * warps;
    const u32 lane = threadIdx.x % k_warp_size;
    m_turn ^= 1;
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        buffers[m_turn][i][first_warp + threadIdx.x / k_warp_size] = sums[i];
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] = lane < warps ? buffers[m_turn][i][first_warp + lane] : 0;
    }
  }

  Real m_inverse_width;
  int m_turn = 0;
};

// Adds up `sums` along y, into the threads of the block's first row. It takes dynamic shared memory
// for the sums of half the block.
template <class Real, int Count>
OPKILN_DEVICE void add_across_rows(Real (&sums)[Count]) {
  Real* const shared = dynamic_shared<Real>();
#pragma unroll 1
  for (u32 rows = blockDim.y / 2; rows > 0; rows /= 2) {
    const u32 stride = rows * blockDim.x;
    const u32 thread = threadIdx.y * blockDim.x + threadIdx.x;
    __syncthreads();
    if (thread >= stride && thread < 2 * stride) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        shared[i * stride + thread - stride] = sums[i];
      }
    }
    __syncthreads();
    if (thread < stride) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        sums[i] += shared[i * stride + thread];
      }
    }
  }
}

}  // namespace norm
}  // namespace opkiln
