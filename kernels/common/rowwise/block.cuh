// Reductions within a block. Its x dimension spans one row, as a power of two up to a warp or as
// whole warps; its y dimension, a power of two, counts the rows that it has in hand.
#pragma once

#include "array.h"
#include "device.cuh"

namespace opkiln {
namespace rowwise {

struct Add {
  template <class T>
  OPKILN_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

template <class T, class Combine = Add>
OPKILN_DEVICE T warp_reduce(T value, Combine combine = {}) {
#pragma unroll
  for (int distance = k_warp_size / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

// Combines each of a thread's values with those of its row's other threads, and gives all of them
// the results. The whole block must call it. The order is fixed, so sums are reproducible.
template <class Real, class Combine = Add>
class RowReduction {
 public:
  OPKILN_DEVICE explicit RowReduction(Combine combine = {}) : m_combine(combine) {}

  template <int Count>
  OPKILN_DEVICE void operator()(Real (&sums)[Count], Real neutral = 0) {
    if (blockDim.x < k_warp_size) {
#pragma unroll 1
      for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
        combine_lanes(sums, distance);
      }
    } else {
      combine_warp(sums);
    }
    if (blockDim.x > k_warp_size) {
      gather_warps(sums, neutral);
      combine_warp(sums);
    }
  }

 private:
  template <int Count>
  OPKILN_DEVICE void combine_lanes(Real (&sums)[Count], int distance) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] = m_combine(sums[i], __shfl_xor_sync(0xffffffff, sums[i], distance));
    }
  }

  template <int Count>
  OPKILN_DEVICE void combine_warp(Real (&sums)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] = warp_reduce(sums[i], m_combine);
    }
  }

  // Gives lane i the sums of the row's warp i. Calls take turns at two buffers, so that one
  // barrier is enough.
  template <int Count>
  OPKILN_DEVICE void gather_warps(Real (&sums)[Count], Real neutral) {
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
      sums[i] = lane < warps ? buffers[m_turn][i][first_warp + lane] : neutral;
    }
  }

  Combine m_combine;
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

}  // namespace rowwise
}  // namespace opkiln
