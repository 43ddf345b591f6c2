// One float vector for SSE2, AVX2, AVX-512 and NEON, in Clang's vector extensions. It needs no
// header and calls no library, so an op that uses it builds in milliseconds on a bare machine.
#pragma once

#include <opkiln/op.h>

#define OPKILN_INLINE inline __attribute__((always_inline))

namespace opkiln::simd {

#if defined(__AVX512F__)
constexpr int k_lanes = 16;
#elif defined(__AVX2__)
constexpr int k_lanes = 8;
#else
constexpr int k_lanes = 4;
#endif

// Operators work lane by lane and take scalars too; `mask ? a : b` selects.
template <class T>
using Vector = T __attribute__((ext_vector_type(k_lanes)));
using Floats = Vector<float>;
using Words = Vector<u32>;
using Masks = Vector<i32>;

template <class To, class From>
OPKILN_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

OPKILN_INLINE Masks lane_numbers() {
  static constexpr i32 k_indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Masks indices;
  __builtin_memcpy(&indices, k_indices, sizeof indices);
  return indices;
}

// All ones in the first `count` lanes.
OPKILN_INLINE Masks first_lanes(i64 count) { return lane_numbers() < static_cast<i32>(count); }

// Adds the lanes pairwise, in a fixed order.
OPKILN_INLINE float sum(Floats x) {
#if defined(__AVX512F__)
  const auto four = (x.lo + x.hi).lo + (x.lo + x.hi).hi;
#elif defined(__AVX2__)
  const auto four = x.lo + x.hi;
#else
  const auto four = x;
#endif
  const auto two = four.lo + four.hi;
  return two.x + two.y;
}

// How each element type is held in a vector, and converted. Narrowing rounds to nearest even.
template <class T>
struct Codec;

template <>
struct Codec<float> {
  using Lane = float;

  static OPKILN_INLINE Floats widen(Floats x) { return x; }
  static OPKILN_INLINE Floats narrow(Floats x) { return x; }
};

template <>
struct Codec<bfloat16> {
  using Lane = u16;

  static OPKILN_INLINE Floats widen(Vector<u16> x) {
    return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
  }

  static OPKILN_INLINE Vector<u16> narrow(Floats x) {
    const Words bits = bit_cast<Words>(x);
    const Words rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    // Rounding would carry a NaN's payload into its sign. All ones is a NaN too.
    // NOLINTNEXTLINE(misc-redundant-expression)
    const Words kept = rounded | bit_cast<Words>(x != x);
    return __builtin_convertvector(bit_cast<Masks>(kept) >> 16, Vector<u16>);
  }
};

template <>
struct Codec<half> {
  using Lane = u16;

#if defined(__F16C__) || defined(__aarch64__)
  static OPKILN_INLINE Floats widen(Vector<u16> x) {
    return __builtin_convertvector(bit_cast<Vector<_Float16>>(x), Floats);
  }

  static OPKILN_INLINE Vector<u16> narrow(Floats x) {
    return bit_cast<Vector<u16>>(__builtin_convertvector(x, Vector<_Float16>));
  }
#else
  static constexpr u32 k_rebias = (127U - 15U) << 23;
  // Floats in [0.5, 1) are spaced like subnormal halves, so adding 0.5 does the rounding.
  static constexpr u32 k_one_half = 0x3f000000U;

  static OPKILN_INLINE Floats widen(Vector<u16> x) {
    const Masks bits = __builtin_convertvector(x, Masks);
    const Masks magnitude = bits & 0x7fff;
    const Words normal = bit_cast<Words>(magnitude << 13) + k_rebias;
    const Floats subnormal = bit_cast<Floats>(bit_cast<Words>(magnitude) | k_one_half) - 0.5F;
    const Words finite = magnitude < 0x400 ? bit_cast<Words>(subnormal) : normal;
    const Words result = magnitude < 0x7c00 ? finite : normal + k_rebias;
    return bit_cast<Floats>(result | (bit_cast<Words>(bits & 0x8000) << 16));
  }

  static OPKILN_INLINE Vector<u16> narrow(Floats x) {
    const Floats magnitude = __builtin_elementwise_abs(x);
    const Words bits = bit_cast<Words>(magnitude);
    const Words normal = (bits - k_rebias + 0xfffU + ((bits >> 13) & 1U)) >> 13;
    const Words subnormal = bit_cast<Words>(magnitude + 0.5F) - k_one_half;
    const Words finite = magnitude < 0x1p-14F ? subnormal : normal;
    const Words special = 0x7c00U | (bit_cast<Words>(bit_cast<Masks>(bits) > 0x7f800000) & 0x200U);
    const Words result = magnitude < 65520.0F ? finite : special;
    return __builtin_convertvector(result | ((bit_cast<Words>(x) >> 16) & 0x8000U), Vector<u16>);
  }
#endif
};

// T is float, half or bfloat16. No alignment is needed.
template <class T>
OPKILN_INLINE Floats load(const T* from) {
  Vector<typename Codec<T>::Lane> lanes;
  __builtin_memcpy(&lanes, static_cast<const void*>(from), sizeof lanes);
  return Codec<T>::widen(lanes);
}

template <class T>
OPKILN_INLINE void store(T* to, Floats x) {
  const auto lanes = Codec<T>::narrow(x);
  __builtin_memcpy(static_cast<void*>(to), &lanes, sizeof lanes);
}

// Reads only `count` elements, at most k_lanes; the other lanes are zero. Tails are rare, and
// keeping them out of line keeps compiles short.
template <class T>
__attribute__((noinline)) Floats load(const T* from, i64 count) {
  Vector<typename Codec<T>::Lane> lanes = 0;
#pragma clang loop unroll(disable)
  for (i64 lane = 0; lane < count; ++lane) {
    typename Codec<T>::Lane value;
    __builtin_memcpy(&value, static_cast<const void*>(from + lane), sizeof value);
    lanes[lane] = value;
  }
  return Codec<T>::widen(lanes);
}

// Writes only `count` elements, at most k_lanes.
template <class T>
__attribute__((noinline)) void store(T* to, Floats x, i64 count) {
  const auto lanes = Codec<T>::narrow(x);
#pragma clang loop unroll(disable)
  for (i64 lane = 0; lane < count; ++lane) {
    const typename Codec<T>::Lane value = lanes[lane];
    __builtin_memcpy(static_cast<void*>(to + lane), &value, sizeof value);
  }
}

}  // namespace opkiln::simd
