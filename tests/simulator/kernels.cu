// Kernels that test the simulator. Those with a `Fault` parameter are right without one.

enum Fault { k_none, k_no_barrier, k_overrun, k_underrun, k_shared_overrun, k_misaligned, k_late };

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

// Each thread takes the value of the one `distance` away, twice. A warp's barrier serves within a
// warp. Without the late barrier, a fast thread overwrites what a slow one has yet to read.
extern "C" __global__ void swap_twice(int* x, int distance, Fault fault) {
  __shared__ int values[64];
  values[threadIdx.x] = -1;
  __syncthreads();
  int value = threadIdx.x;
  for (int round = 0; round < 2; ++round) {
    values[threadIdx.x] = value;
    if (fault != k_no_barrier) {
      distance < 32 ? __syncwarp() : __syncthreads();
    }
    value = values[threadIdx.x ^ distance] + 100;
    if (fault != k_late) {
      distance < 32 ? __syncwarp() : __syncthreads();
    }
  }
  x[threadIdx.x] = value;
}

extern "C" __global__ void sum_four(float* x, Fault fault) {
  const float4 four = *reinterpret_cast<float4*>(x + (fault == k_misaligned));
  x[0] = four.x + four.y + four.z + four.w;
}

extern "C" __global__ void pick_local(int* x, int index) {
  int squares[40];
  for (int i = 0; i < 40; ++i) {
    squares[i] = i * i * *x;
  }
  *x = squares[index];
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
      __popc(__match_any_sync(~0u, t / 8)),
  };
  for (const int result : results) {
    out[t] = result;
    out += 64;
  }
  atomicAdd(counter, t);
}

extern "C" __global__ void diverge(int* out, bool in_shuffle) {
  if (threadIdx.x < 16) {
    asm volatile("bar.sync 0; // One of two.");
  } else if (in_shuffle) {
    *out = __shfl_sync(~0u, 1, 0);
  } else {
    asm volatile("bar.sync 0; // The other.");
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

extern "C" __global__ void note_last_block(int* x) { *x = blockIdx.x; }

// Each thread adds to the sum under a lock, and each block then waits for the next one.
extern "C" __global__ void take_turns(volatile int* sum, int* lock, volatile int* done) {
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  *sum = *sum + 1;
  atomicExch(lock, 0);
  __syncthreads();
  while (blockIdx.x + 1 < gridDim.x && done[blockIdx.x + 1] == 0) {
  }
  done[blockIdx.x] = 1;
}

__device__ __noinline__ int doubled(int x) { return 2 * x; }
__device__ __noinline__ int quadrupled(int x) { return doubled(doubled(x)); }
__device__ int (*functions[])(int) = {doubled, quadrupled};

extern "C" __global__ void call(int* x) {
  x[threadIdx.x] = functions[threadIdx.x % 2](threadIdx.x);
  if (threadIdx.x == 3) {
    printf("%d%% of %s is %.1f\n", 50, "seven", 3.5);
  }
}

#if __CUDA_ARCH__ >= 800
extern "C" __global__ void copy_through_shared(int* x, Fault fault) {
  __shared__ int staged[32];
  const unsigned to = __cvta_generic_to_shared(&staged[threadIdx.x]);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(x + threadIdx.x)
               : "memory");
  if (fault != k_no_barrier) {
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
  __syncwarp();
  x[threadIdx.x] = staged[31 - threadIdx.x];
}
#endif

#if __CUDA_ARCH__ >= 900
// Two blocks send each other their numbers. The fault is to wait for the wrong phase.
extern "C" __global__ void __cluster_dims__(2, 1, 1) trade(int* x, Fault fault) {
  __shared__ unsigned long long barrier;
  __shared__ int mail;
  const unsigned own = __cvta_generic_to_shared(&barrier);
  const unsigned box = __cvta_generic_to_shared(&mail);
  asm volatile(
      "{ .reg .u32 to, counter; .reg .pred done;\n"
      "  mbarrier.init.shared.b64 [%0], 1;\n"
      "  barrier.cluster.arrive; barrier.cluster.wait;\n"
      "  mbarrier.arrive.expect_tx.shared.b64 _, [%0], 4;\n"
      "  mapa.shared::cluster.u32 to, %1, %2;\n"
      "  mapa.shared::cluster.u32 counter, %0, %2;\n"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %3, [counter];\n"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %4;\n"
      "  @!done bra again; }" ::"r"(own),
      "r"(box), "r"(1 - blockIdx.x % 2), "r"(blockIdx.x), "r"(int(fault == k_no_barrier))
      : "memory");
  x[blockIdx.x] = mail;
}
#endif
