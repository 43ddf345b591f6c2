// What the built-in kernels would otherwise take from CUDA's headers, which a machine may lack.
// C++14, NVRTC 10.2 and later, sm_50 and later.
#pragma once

#include <opkiln/op.h>

#define OPKILN_DEVICE __device__ __forceinline__

namespace opkiln {

constexpr int k_warp_size = 32;
constexpr int k_pack_bytes = 16;  // The widest load or store.

template <class To, class From>
OPKILN_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

// Conversions. Narrowing rounds to nearest even, and a NaN stays a NaN.

OPKILN_DEVICE float to_float(float value) { return value; }

OPKILN_DEVICE float to_float(bfloat16 value) { return bit_cast<float>(u32(value.bits) << 16); }

OPKILN_DEVICE float to_float(half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T>
OPKILN_DEVICE T from_float(float value);

template <>
OPKILN_DEVICE float from_float<float>(float value) {
  return value;
}

template <>
OPKILN_DEVICE bfloat16 from_float<bfloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const u32 bits = bit_cast<u32>(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return {u16(is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
OPKILN_DEVICE half from_float<half>(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
}

// Two 16-bit floats in one word, the first in its low half.
template <class T>
OPKILN_DEVICE u32 pair_from_floats(float first, float second) {
  return from_float<T>(first).bits | u32(from_float<T>(second).bits) << 16;
}

template <class T>
OPKILN_DEVICE float pair_to_float(u32 pair, int index) {
  return to_float(T{u16(pair >> 16 * index)});
}

template <>
OPKILN_DEVICE float pair_to_float<bfloat16>(u32 pair, int index) {
  return bit_cast<float>(index == 0 ? pair << 16 : pair & 0xffff0000);
}

// Rounding to float first changes nothing, since that has over twice the precision.
template <class T>
OPKILN_DEVICE u32 add_pairs(u32 a, u32 b) {
  return pair_from_floats<T>(pair_to_float<T>(a, 0) + pair_to_float<T>(b, 0),
                             pair_to_float<T>(a, 1) + pair_to_float<T>(b, 1));
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
template <>
OPKILN_DEVICE u32 add_pairs<half>(u32 a, u32 b) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3c003c00), "r"(b));
  return a;
}

template <>
OPKILN_DEVICE u32 add_pairs<bfloat16>(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80), "r"(b));
  return a;
}

template <>
OPKILN_DEVICE u32 pair_from_floats<half>(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

template <>
OPKILN_DEVICE u32 pair_from_floats<bfloat16>(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
#endif

// N consecutive elements that move together, 16 bytes at a time if there are that many. Their
// address must be a multiple of alignof(Pack). N is a power of two.
template <class T, int N, bool = sizeof(T) == 2>
struct alignas(sizeof(T) * N < k_pack_bytes ? sizeof(T) * N : k_pack_bytes) Pack {
  T values[N];

  OPKILN_DEVICE T operator[](int index) const { return values[index]; }

  OPKILN_DEVICE void assign(const T (&from)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = from[i];
    }
  }
};

// 16-bit elements stay two to a register, and are read and assigned as floats.
template <class T, int N>
struct alignas(2 * N < k_pack_bytes ? 2 * N : k_pack_bytes) Pack<T, N, true> {
  u32 pairs[N / 2];

  OPKILN_DEVICE float operator[](int index) const {
    return pair_to_float<T>(pairs[index / 2], index % 2);
  }

  OPKILN_DEVICE void assign(const float (&from)[N]) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      pairs[i] = pair_from_floats<T>(from[2 * i], from[2 * i + 1]);
    }
  }
};

template <class T>
struct Pack<T, 1, true> {
  T value;

  OPKILN_DEVICE float operator[](int /*index*/) const { return to_float(value); }
  OPKILN_DEVICE void assign(const float (&from)[1]) { value = from_float<T>(from[0]); }
};

// The type that a Pack of T is read and assigned as.
template <class T>
using Widened = decltype(Pack<T, 1>()[0]);

template <class T, int N>
OPKILN_DEVICE void add_to(float (&sums)[N], const Pack<T, N>& terms) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sums[i] += terms[i];
  }
}

template <class T, int N>
OPKILN_DEVICE void add_to(Pack<float, N>& sums, const Pack<T, N>& terms) {
  add_to(sums.values, terms);
}

template <class T, int N>
OPKILN_DEVICE void add_to(Pack<T, N, true>& sums, const Pack<T, N, true>& terms) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    sums.pairs[i] = add_pairs<T>(sums.pairs[i], terms.pairs[i]);
  }
}

template <int N, class T>
OPKILN_DEVICE Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <class T, class Value, int N>
OPKILN_DEVICE void store_pack(T* to, const Value (&values)[N]) {
  Pack<T, N> pack;
  pack.assign(values);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Starts moving the memory at `address` into the L2 cache.
OPKILN_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Within two units in the last place, and without the slow paths of the exact operations.

OPKILN_DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// A result that would be subnormal is zero.
OPKILN_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

OPKILN_DEVICE float fast_rsqrt(float value) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

OPKILN_DEVICE float fast_sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// A divisor beyond 2^126 counts as infinite.
OPKILN_DEVICE float fast_divide(float dividend, float divisor) {
  asm("div.approx.f32 %0, %0, %1;" : "+f"(dividend) : "f"(divisor));
  return dividend;
}

// The launch's dynamic shared memory, aligned for any pack.
extern __shared__ __attribute__((aligned(16))) unsigned char dynamic_shared_bytes[];

template <class T>
OPKILN_DEVICE T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace opkiln
