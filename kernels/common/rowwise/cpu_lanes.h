// Walks a row in vectors of floats or doubles, with one loop body for whole vectors and the tail.
#pragma once

#include "arguments.h"
#include "simd.h"

// Vectors wider than a register pass only between functions that are inlined.
#pragma clang diagnostic ignored "-Wpsabi"

#define OPKILN_INLINE_LAMBDA __attribute__((always_inline))

namespace opkiln::rowwise::cpu {

// A store that bypasses the cache spares reading the line first. Others see it only after a fence.
#if defined(__x86_64__)
constexpr bool k_can_stream = true;
OPKILN_INLINE void finish_streaming() { __builtin_ia32_sfence(); }
#else
constexpr bool k_can_stream = false;
OPKILN_INLINE void finish_streaming() {}
#endif

// How many elements ahead of ordinary stores their cache lines are fetched.
constexpr i64 k_store_lead = 256;

// A vector's worth of columns: all of its lanes, or for a Tail only the first `count`.
template <class Real, bool Tail>
struct Lanes;

// Stands for bfloat16 in rows whose columns may come in any order. Taking the even ones into one
// register and the odd ones into another needs no shuffle. Floats that are used beside such a row
// must have been through reorder().
struct UnorderedBfloat16 : bfloat16 {};

// Floats go in two registers at a time, which also makes two chains of additions.
template <bool Tail>
struct Lanes<float, Tail> {
  static constexpr i64 k_half = simd::k_lanes;
  static constexpr i64 k_count = 2 * k_half;
  using Values = float __attribute__((ext_vector_type(k_count)));

  i64 column;
  i64 count;

  static OPKILN_INLINE Values join(simd::Floats low, simd::Floats high) {
    Values values;
    values.lo = low;
    values.hi = high;
    return values;
  }

  template <class T>
  OPKILN_INLINE Values load(const T* row) const {
    const T* const from = row + column;
    if constexpr (Tail) {
      return join(simd::load(from, smaller(count, k_half)),
                  simd::load(from + k_half, count - k_half));
    } else {
      return join(simd::load(from), simd::load(from + k_half));
    }
  }

  template <class T>
  OPKILN_INLINE void store(T* row, Values values) const {
    T* const to = row + column;
    if constexpr (Tail) {
      simd::store(to, values.lo, smaller(count, k_half));
      simd::store(to + k_half, values.hi, count - k_half);
    } else {
      simd::store(to, values.lo);
      simd::store(to + k_half, values.hi);
    }
  }

  OPKILN_INLINE Values load(const UnorderedBfloat16* row) const {
    if constexpr (Tail) {
      return load<bfloat16>(row);
    } else {
      simd::Words pairs;
      __builtin_memcpy(&pairs, static_cast<const void*>(row + column), sizeof pairs);
      return join(simd::bit_cast<simd::Floats>(pairs << 16),
                  simd::bit_cast<simd::Floats>(pairs & 0xffff0000U));
    }
  }

  // Ties round away from zero, at a third of the cost. No NaN may have bits in its low half.
  OPKILN_INLINE void store(UnorderedBfloat16* row, Values values) const {
    if constexpr (Tail) {
      store<bfloat16>(row, values);
    } else {
      const simd::Words pairs = in_pairs(values, 0x8000U, 0x8000U);
      __builtin_memcpy(static_cast<void*>(row + column), &pairs, sizeof pairs);
    }
  }

  // For a result that must be torch's to the bit. Ties are common among sums.
  template <class T>
  OPKILN_INLINE void store_to_even(T* row, Values values) const {
    if constexpr (__is_same(T, UnorderedBfloat16) && !Tail) {
      const auto carry = [](simd::Floats half) OPKILN_INLINE_LAMBDA {
        return 0x7fffU + (simd::bit_cast<simd::Words>(half) >> 16 & 1U);
      };
      const simd::Words pairs = in_pairs(values, carry(values.lo), carry(values.hi));
      __builtin_memcpy(static_cast<void*>(row + column), &pairs, sizeof pairs);
    } else {
      store(row, values);
    }
  }

  // Stores what the op will not read again. With `streams`, the row is aligned to a cache line.
  template <class T>
  OPKILN_INLINE void output(T* row, Values values, bool streams) const {
    if (Tail || !streams) {
      for (i64 offset = 0; offset < k_count; offset += 64 / sizeof(T)) {
        __builtin_prefetch(row + column + offset + k_store_lead);
      }
      store(row, values);
    } else if constexpr (__is_same(T, UnorderedBfloat16)) {
      stream(row + column, in_pairs(values, 0x8000U, 0x8000U));
    } else {
      stream(row + column, simd::Codec<T>::narrow(values.lo));
      stream(row + column + k_half, simd::Codec<T>::narrow(values.hi));
    }
  }

  template <class Packed>
  static OPKILN_INLINE void stream(void* to, Packed packed) {
    __builtin_nontemporal_store(packed, static_cast<Packed*>(to));
  }

  static OPKILN_INLINE simd::Words in_pairs(Values values, simd::Words even, simd::Words odd) {
    return (simd::bit_cast<simd::Words>(values.lo) + even) >> 16 |
           ((simd::bit_cast<simd::Words>(values.hi) + odd) & 0xffff0000U);
  }

  // Zeroes the lanes past the row's end.
  OPKILN_INLINE Values trim(Values values) const {
    if constexpr (Tail) {
      return join(simd::first_lanes(count) ? values.lo : 0.0F,
                  simd::first_lanes(count - k_half) ? values.hi : 0.0F);
    } else {
      return values;
    }
  }
};

// Doubles go in pairs, which every target has, so a tail is a single element.
template <bool Tail>
struct Lanes<double, Tail> {
  using Values = double __attribute__((ext_vector_type(2)));
  static constexpr i64 k_count = 2;

  i64 column;
  i64 count;

  OPKILN_INLINE Values load(const double* row) const {
    return {row[column], Tail ? 0 : row[column + 1]};
  }

  OPKILN_INLINE void store(double* row, Values values) const {
    __builtin_memcpy(row + column, &values, Tail ? sizeof(double) : sizeof values);
  }

  OPKILN_INLINE void store_to_even(double* row, Values values) const { store(row, values); }
  OPKILN_INLINE void output(double* row, Values values, bool /*streams*/) const {
    store(row, values);
  }

  OPKILN_INLINE Values trim(Values values) const { return {values.x, Tail ? 0 : values.y}; }
};

template <class Real>
using Values = typename Lanes<Real, false>::Values;

OPKILN_INLINE float sum(Values<float> values) { return simd::sum(values.lo + values.hi); }
OPKILN_INLINE double sum(Values<double> values) { return values.x + values.y; }

template <class Real, class Body>
OPKILN_INLINE void for_each_lanes(i64 begin, i64 end, const Body& body) {
  constexpr i64 k_count = Lanes<Real, false>::k_count;
  i64 column = begin;
#pragma clang loop unroll(disable)
  for (; column + k_count <= end; column += k_count) {
    body(Lanes<Real, false>{column, k_count});
  }
  if (column < end) {
    body(Lanes<Real, true>{column, end - column});
  }
}

// Starts loading the lanes' columns of `row`, which need not exist, into the L2 cache.
template <class Real, bool Tail, class T>
OPKILN_INLINE void prefetch(Lanes<Real, Tail> lanes, const T* row) {
  constexpr i64 k_line = 64 / sizeof(T);
  for (i64 offset = 0; offset < lanes.k_count; offset += k_line) {
    __builtin_prefetch(row + lanes.column + offset, 0, 2);
  }
}

// Finds the row's sums of the terms that body(lanes, sums) adds. Summing in blocks keeps wide rows
// accurate, and lets the processor overlap the blocks' chains of additions.
template <class Real, int Count, class Body>
OPKILN_INLINE void row_sums(i64 width, Real (&results)[Count], const Body& body) {
  constexpr i64 k_block = 16 * Lanes<Real, false>::k_count;
  Values<Real> totals[Count] = {};
  for (i64 begin = 0; begin < width; begin += k_block) {
    Values<Real> sums[Count] = {};
    for_each_lanes<Real>(begin, smaller(begin + k_block, width),
                         [&](auto lanes) OPKILN_INLINE_LAMBDA { body(lanes, sums); });
    for (int i = 0; i < Count; ++i) {
      totals[i] += sums[i];
    }
  }
  for (int i = 0; i < Count; ++i) {
    results[i] = sum(totals[i]);
  }
}

template <class Real, int Count, class Body>
OPKILN_INLINE void row_means(i64 width, Real (&means)[Count], const Body& body) {
  row_sums(width, means, body);
  for (int i = 0; i < Count; ++i) {
    means[i] /= static_cast<Real>(width);
  }
}

template <class Real>
OPKILN_INLINE Real plain_nan(Real value) {
  return __builtin_isnan(value) ? __builtin_nanf("") : value;
}

// Puts floats into the order of UnorderedBfloat16's lanes, or back, and makes their NaNs plain.
template <class Real>
__attribute__((noinline)) void reorder(Real* values, i64 count, bool back) {
  constexpr i64 k_count = Lanes<Real, false>::k_count;
  for (Real* group = values; group + k_count <= values + count; group += k_count) {
    Values<Real> before = Lanes<Real, false>{}.load(group);
    // NOLINTNEXTLINE(misc-redundant-expression)
    before = before == before ? before : Real{__builtin_nanf("")};
    Values<Real> after;
    if (back) {
      after.even = before.lo;
      after.odd = before.hi;
    } else {
      after.lo = before.even;
      after.hi = before.odd;
    }
    Lanes<Real, false>{}.store(group, after);
  }
}

// Conversions between an array of any type and Reals, for all but the commonest rows.

template <class Visitor>
OPKILN_INLINE void visit_narrow(const Array& array, const Visitor& visitor) {
  if (array.type == Type::float16) {
    visitor(static_cast<half*>(array.data));
  } else if (array.type == Type::bfloat16) {
    visitor(static_cast<bfloat16*>(array.data));
  } else {
    visitor(static_cast<float*>(array.data));
  }
}

__attribute__((noinline)) inline void read(const Array& from, i64 start, i64 count, float* to) {
  visit_narrow(from, [&](const auto* data) {
    for_each_lanes<float>(0, count, [&](auto lanes) OPKILN_INLINE_LAMBDA {
      lanes.store(to, lanes.load(data + start));
    });
  });
}

__attribute__((noinline)) inline void write(const Array& to, i64 start, i64 count,
                                            const float* from) {
  visit_narrow(to, [&](auto* data) {
    for_each_lanes<float>(0, count, [&](auto lanes) OPKILN_INLINE_LAMBDA {
      lanes.store(data + start, lanes.load(from));
    });
  });
}

constexpr i64 k_relay_size = 256;

__attribute__((noinline)) inline void read(const Array& from, i64 start, i64 count, double* to) {
  if (from.type == Type::float64) {
    __builtin_memcpy(to, static_cast<const double*>(from.data) + start, count * sizeof(double));
    return;
  }
  float relay[k_relay_size];
#pragma clang loop unroll(disable)
  for (i64 i = 0; i < count; ++i) {
    if (i % k_relay_size == 0) {
      read(from, start + i, smaller(k_relay_size, count - i), relay);
    }
    to[i] = relay[i % k_relay_size];
  }
}

__attribute__((noinline)) inline void write(const Array& to, i64 start, i64 count,
                                            const double* from) {
  if (to.type == Type::float64) {
    __builtin_memcpy(static_cast<double*>(to.data) + start, from, count * sizeof(double));
    return;
  }
  float relay[k_relay_size];
#pragma clang loop unroll(disable)
  for (i64 i = 0; i < count; ++i) {
    const i64 slot = i % k_relay_size;
    relay[slot] = static_cast<float>(from[i]);
    if (slot == k_relay_size - 1 || i == count - 1) {
      write(to, start + i - slot, slot + 1, relay);
    }
  }
}

}  // namespace opkiln::rowwise::cpu
