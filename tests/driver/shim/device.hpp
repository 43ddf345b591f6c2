// CUDA's device language for a host compiler, in C++14. It includes no system header, which would
// take longer to compile than the kernel.
#pragma once

#include "abi.hpp"
#include "math.hpp"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// One block runs at a time. shared.ld gathers the section, so that it can be poisoned.
#define __shared__ __attribute__((section(".shared"))) static

using size_t = __SIZE_TYPE__;
using ptrdiff_t = __PTRDIFF_TYPE__;
using dim3 = uint3;

constexpr int warpSize = shim::k_warp_size;

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

#define SHIM_VECTORS(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

SHIM_VECTORS(ushort, unsigned short)
SHIM_VECTORS(int, int)
SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(float, float)
SHIM_VECTORS(double, double)

inline void __trap() { shim::fault("the kernel trapped"); }

// Memory. Threads switch only where they wait, so plain accesses are atomic and ordered.

inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T>
T __ldg(const T* address) {
  return *address;
}

#define SHIM_ATOMIC(name, updated)  \
  template <class T, class Value>   \
  T name(T* address, Value given) { \
    const T old = *address;         \
    const T value = given;          \
    *address = updated;             \
    return old;                     \
  }

SHIM_ATOMIC(atomicAdd, old + value)
SHIM_ATOMIC(atomicSub, old - value)
SHIM_ATOMIC(atomicExch, value)
SHIM_ATOMIC(atomicMin, value < old ? value : old)
SHIM_ATOMIC(atomicMax, value > old ? value : old)
SHIM_ATOMIC(atomicAnd, (old & value))
SHIM_ATOMIC(atomicOr, old | value)
SHIM_ATOMIC(atomicXor, old ^ value)
SHIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <class T, class Expected, class Value>
T atomicCAS(T* address, Expected expected, Value value) {
  return atomicExch(address, *address == T(expected) ? T(value) : *address);
}

// Barriers and votes.

inline void __syncthreads(int line = __builtin_LINE()) { shim::barrier(false, line); }

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return shim::barrier(vote, line).votes;
}

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return shim::barrier(vote, line).votes > 0;
}

inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  const shim::Tally tally = shim::barrier(vote, line);
  return tally.votes == tally.threads;
}

inline void __syncwarp(unsigned mask = ~0u) { shim::exchange(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const shim::Exchange& all = shim::exchange(mask, vote != 0);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < shim::k_warp_size; ++lane) {
    votes |= unsigned(all.values[lane] & 1) << lane;
  }
  return votes & all.lanes;
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Shuffles. `width` divides the warp into segments.

namespace shim {

template <class T>
__attribute__((no_sanitize("address", "undefined"))) T shuffle(unsigned mask, T value, int source) {
  union {
    Bits bits;
    T value;
  } both = {0};
  static_assert(sizeof both == sizeof(Bits), "a shuffle moves at most 8 bytes");
  both.value = value;
  both.bits = exchange(mask, both.bits).values[source];
  return both.value;
}

}  // namespace shim

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return shim::shuffle(mask, value, (shim::lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  const unsigned lane = shim::lane();
  return shim::shuffle(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  const unsigned lane = shim::lane();
  return shim::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
  const unsigned lane = shim::lane();
  const unsigned source = lane ^ flipped;
  return shim::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

// For the text that simulator/builder.py writes.

extern "C" unsigned char shim_shared_begin[], shim_shared_end[];

namespace shim {

struct DynamicShared {
  template <class T>
  operator T*() const {
    return static_cast<T*>(dynamic_shared());
  }
};

template <class Function, Function function>
struct Entry;

template <class... Parameters, void (*function)(Parameters...)>
struct Entry<void (*)(Parameters...), function> {
  template <class Index, Index... indices>
  struct Call {
    static void run(void* const* arguments) {
      function(*static_cast<Parameters*>(arguments[indices])...);
    }
  };

  static Kernel describe(const Variable* variables) {
    static const unsigned sizes[] = {sizeof(Parameters)..., 0};
    return {__make_integer_seq<Call, unsigned, sizeof...(Parameters)>::run,
            sizeof...(Parameters),
            sizes,
            shim_shared_begin,
            shim_shared_end,
            variables};
  }
};

}  // namespace shim
