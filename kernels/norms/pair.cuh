// From sm_90, two blocks can form a cluster and write to each other's shared memory. That lets them
// share a row that is too wide for one multiprocessor's registers.
#pragma once

#include "moments.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && defined(__cluster_dims__) && \
    __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define OPKILN_HAS_PAIRS 1
#define OPKILN_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define OPKILN_HAS_PAIRS 0
#define OPKILN_IN_PAIRS
#endif

namespace opkiln {
namespace norm {

#if OPKILN_HAS_PAIRS

// RowMeans for a row that spans both blocks of a pair, each of at most 16 warps. Every warp sends
// its sums to both blocks, whose barriers count the bytes that arrive. The cluster's own barrier
// would be simpler, but it empties the L1 cache, which holds the weights.
template <int Count>
class PairMeans {
 public:
  OPKILN_DEVICE explicit PairMeans(int width) : m_inverse_width(1.0F / width) {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" : : "r"(barrier(threadIdx.x)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" : : : "memory");
  }

  // Calls take turns at two mailboxes. Nobody can send for call n + 2 until every warp has sent for
  // n + 1, and has therefore read n.
  OPKILN_DEVICE void operator()(float (&sums)[Count]) {
    const u32 turn = m_calls % 2;
    const u32 lane = threadIdx.x % k_warp_size;
    const u32 warps = blockDim.x / k_warp_size;
    if (threadIdx.x == 0) {
      expect(barrier(turn), 2 * warps * Count * sizeof(float));
    }
    const u32 sender = blockIdx.x % 2 * warps + threadIdx.x / k_warp_size;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] = warp_reduce(sums[i]);
      if (lane < 2) {
        send(sums[i], lane, address_of(&mailbox(turn).sums[i][sender]), barrier(turn));
      }
    }
    wait(barrier(turn), m_calls / 2 % 2);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] = warp_reduce(lane < 2 * warps ? mailbox(turn).sums[i][lane] : 0) * m_inverse_width;
    }
    ++m_calls;
  }

 private:
  struct Mailbox {
    u64 barrier;
    float sums[Count][k_warp_size];
  };

  static OPKILN_DEVICE Mailbox& mailbox(u32 turn) {
    __shared__ Mailbox mailboxes[2];
    return mailboxes[turn];
  }

  static OPKILN_DEVICE u32 address_of(const void* shared) {
    return static_cast<u32>(__cvta_generic_to_shared(shared));
  }

  static OPKILN_DEVICE u32 barrier(u32 turn) { return address_of(&mailbox(turn).barrier); }

  static OPKILN_DEVICE void expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :
                 : "r"(barrier), "r"(bytes)
                 : "memory");
  }

  static OPKILN_DEVICE void send(float value, u32 block, u32 address, u32 barrier) {
    asm volatile(
        "{ .reg .u32 to, counter;\n"
        "  mapa.shared::cluster.u32 to, %2, %1;\n"
        "  mapa.shared::cluster.u32 counter, %3, %1;\n"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %0, [counter]; }"
        :
        : "f"(value), "r"(block), "r"(address), "r"(barrier)
        : "memory");
  }

  static OPKILN_DEVICE void wait(u32 barrier, u32 parity) {
    for (u32 done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred complete;\n"
          "  mbarrier.try_wait.parity.shared.b64 complete, [%1], %2;\n"
          "  selp.u32 %0, 1, 0, complete; }"
          : "=r"(done)
          : "r"(barrier), "r"(parity)
          : "memory");
    }
  }

  float m_inverse_width;
  u32 m_calls = 0;
};

#else

// Where the blocks cannot talk, each has to sum the whole row.
template <int Count>
using PairMeans = RowMeans<float>;

#endif

}  // namespace norm
}  // namespace opkiln
