// Kernels that test the test driver. Those with a `Fault` parameter are right without one.
#include "../../kernels/common/device.cuh"

enum Fault { k_none, k_no_barrier, k_overrun, k_underrun, k_shared_overrun, k_misaligned };

extern "C" __global__ void __launch_bounds__(128) saxpy(const float* x, float* y, long n, float a) {
  const long i = long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) {
    y[i] += a * x[i];
  }
}

// Each block reverses 64 floats.
template <bool dynamic>
__global__ void reverse(float* x, Fault fault) {
  __shared__ float fixed[64];
  extern __shared__ float sized_at_launch[];
  float* shared = dynamic ? sized_at_launch : fixed;
  x += 64 * int(blockIdx.x) + (fault == k_overrun) - (fault == k_underrun);
  shared[threadIdx.x + (fault == k_shared_overrun)] = x[threadIdx.x];
  if (fault != k_no_barrier) {
    __syncthreads();
  }
  x[threadIdx.x] = shared[63 - threadIdx.x];
}
template __global__ void reverse<false>(float*, Fault);
template __global__ void reverse<true>(float*, Fault);

// Without its barrier this is right whenever warp 0 runs first.
extern "C" __global__ void broadcast(float* x, Fault fault) {
  __shared__ float value;
  if (threadIdx.x == 0) {
    value = 7;
  }
  if (fault != k_no_barrier) {
    __syncthreads();
  }
  x[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

extern "C" __global__ void sum_pack(float* x, Fault fault) {
  const opkiln::Pack<float, 4> pack = opkiln::load_pack<4>(x + (fault == k_misaligned));
  x[0] = pack[0] + pack[1] + pack[2] + pack[3];
}

// Fills one row of 64 results for each operation.
extern "C" __global__ void collectives(int* out, int* counter) {
  const int t = threadIdx.y * blockDim.x + threadIdx.x;
  const int results[] = {
      __shfl_sync(~0u, t, 3, 8),
      __shfl_up_sync(~0u, t, 2, 16),
      __shfl_down_sync(~0u, t, 5),
      __shfl_xor_sync(~0u, t, 9),
      __shfl_xor_sync(t % 32 < 16 ? 0xffffu : 0xffff0000u, t, 1),
      __popc(__ballot_sync(~0u, t < 40)),
      __any_sync(~0u, t == 40),
      __all_sync(~0u, t != 40),
      __syncthreads_count(t % 4 == 0),
      __syncthreads_and(t < 63),
      __syncthreads_or(t == 63),
  };
  for (const int result : results) {
    out[t] = result;
    out += 64;
  }
  atomicAdd(counter, t);
}

extern "C" __global__ void diverge(int* out, bool in_shuffle) {
  if (threadIdx.x < 16) {
    __syncthreads();
  } else if (in_shuffle) {
    *out = __shfl_sync(~0u, 1, 0);
  } else {
    __syncthreads();
  }
}

struct Table {
  float* rows[100];
  int count;
};

extern "C" __global__ void number_rows(char first, Table table) {
  for (int row = 0; row < table.count; ++row) {
    *table.rows[row] = first + row;
  }
}

extern "C" __global__ void increment(int* x) { *x += 1; }
