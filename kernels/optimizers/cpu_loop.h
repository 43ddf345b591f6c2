// Applies a rule to a range of one item, in float vectors.
#pragma once

#include "dither.h"
#include "simd.h"

namespace opkiln {

// Loops advance by two vectors, which halves the cost of choosing a conversion at run time.
constexpr i64 k_stride = 2 * simd::k_lanes;

// The hardware's prefetcher starts afresh at every page. Asking so many elements ahead hides it.
constexpr i64 k_prefetch_distance = 256;

// Works on [begin, end), and may touch memory up to the next multiple of k_stride.
using Loop = Totals (*)(const void* rule, const Item& item, i64 begin, i64 end);

struct Pair {
  simd::Floats a, b;
};

template <class T>
OPKILN_INLINE void prefetch(const T* from) {
  // Four streams of floats crowd each other out of the first cache, so they stop at the second.
  constexpr int locality = sizeof(T) == sizeof(float) ? 2 : 3;
  __builtin_prefetch(from + k_prefetch_distance, 0, locality);
  if constexpr (k_stride * sizeof(T) > 64) {
    __builtin_prefetch(from + k_prefetch_distance + simd::k_lanes, 0, locality);
  }
}

// A codec moves one stride of an operand. This one knows the operand's type.
template <class T>
struct Typed {
  static OPKILN_INLINE Pair load(const void* data, Format /*format*/, i64 at) {
    const T* from = static_cast<const T*>(data) + at;
    prefetch(from);
    return {simd::load(from), simd::load(from + simd::k_lanes)};
  }

  static OPKILN_INLINE void store(void* data, Format /*format*/, i64 at, Pair x) {
    simd::store(static_cast<T*>(data) + at, x.a);
    simd::store(static_cast<T*>(data) + at + simd::k_lanes, x.b);
  }
};

// Its branches go the same way throughout a tensor, so they cost little.
struct AnyFormat {
  static OPKILN_INLINE Pair load(const void* data, Format format, i64 at) {
    if (__builtin_expect(format == Format::float32, 1)) {
      return Typed<float>::load(data, format, at);
    }
    if (format == Format::none) {
      return {0, 0};
    }
    return format == Format::bfloat16 ? Typed<bfloat16>::load(data, format, at)
                                      : Typed<half>::load(data, format, at);
  }

  static OPKILN_INLINE void store(void* data, Format format, i64 at, Pair x) {
    if (__builtin_expect(format == Format::float32, 1)) {
      Typed<float>::store(data, format, at, x);
    } else if (format == Format::bfloat16) {
      Typed<bfloat16>::store(data, format, at, x);
    } else if (format == Format::float16) {
      Typed<half>::store(data, format, at, x);
    }
  }
};

// The operands and modes that a loop serves. k_others have the second codec, the rest the first.
template <u32 k_operands, class First, u32 k_others = 0, class Second = First>
struct Layout {
  static constexpr u32 k_present = k_operands;

  template <int k_operand>
  using Codec = __type_pack_element<(k_others >> k_operand & 1), First, Second>;
};

// One stride of every operand, in registers.
template <class Rule, class Layout, int... k_operand>
struct Strides {
  // Copies of the item's, so that stores cannot be thought to change them.
  void* data[k_max_operands];
  Format formats[k_max_operands];
  simd::Floats a[k_slots];
  simd::Floats b[k_slots];
  u32 modes;
  u32 seed;

  OPKILN_INLINE explicit Strides(const Item& item)
      : data{item.data[k_operand]...},
        formats{item.formats[k_operand]...},
        modes(item.modes & Rule::k_modes & Layout::k_present),
        seed((modes & k_dithers) != 0 ? seed_of(item) : 0) {}

  template <int k>
  OPKILN_INLINE Pair fetch(i64 at) const {
    if constexpr ((Rule::k_reads & Layout::k_present) >> k & 1) {
      return Layout::template Codec<k>::load(data[k], formats[k], at);
    }
    return {0, 0};
  }

  template <int k>
  OPKILN_INLINE void load(i64 at) {
    const Pair x = fetch<k>(at);
    a[k] = x.a;
    b[k] = x.b;
  }

  template <int k>
  OPKILN_INLINE void store(i64 at) const {
    using Codec = typename Layout::template Codec<k>;
    if constexpr (((Rule::k_writes & Layout::k_present) >> k & 1) == 0) {
      return;
    } else if constexpr (k != Operand::copy) {
      Codec::store(data[k], formats[k], at, {a[k], b[k]});
    } else if (formats[k] != Format::none) {
      Codec::store(data[k], formats[k], at, fetch<Operand::p>(at));
    }
  }

  OPKILN_INLINE void follow_copy(i64 at) {
    using Codec = typename Layout::template Codec<Operand::copy>;
    const Format format = formats[Operand::copy];
    const Pair found = Codec::load(data[Operand::copy], format, at);
    Pair stored;
    Codec::store(&stored, format, 0, {a[Operand::p], b[Operand::p]});
    const Pair expected = Codec::load(&stored, format, 0);
    a[Operand::p] = found.a == expected.a ? a[Operand::p] : found.a;
    b[Operand::p] = found.b == expected.b ? b[Operand::p] : found.b;
  }

  template <int k>
  OPKILN_INLINE void dither(simd::Floats* x, simd::Words noise) const {
    if ((k_dithered & Layout::k_present) >> k & 1 && formats[k] == Format::bfloat16) {
      x[k] = simd::bit_cast<simd::Floats>(dithered(k, simd::bit_cast<simd::Words>(x[k]), noise));
    }
  }

  OPKILN_INLINE void dither(i64 at) {
    const simd::Words elements =
        simd::bit_cast<simd::Words>(simd::lane_numbers()) + static_cast<u32>(at);
    const simd::Words first =
        noise_at(seed, elements, simd::bit_cast<simd::Words>(a[Operand::unscaled]));
    const simd::Words second =
        noise_at(seed, elements + simd::k_lanes, simd::bit_cast<simd::Words>(b[Operand::unscaled]));
    ((dither<k_operand>(a, first), dither<k_operand>(b, second)), ...);
  }

  template <class Step>
  OPKILN_INLINE void apply(const Step& step, i64 at) {
    (load<k_operand>(at), ...);
    if constexpr ((Rule::k_modes & Layout::k_present & k_follows) != 0) {
      if ((modes & k_follows) != 0) {
        follow_copy(at);
      }
    }
    step(a);
    step(b);
    if constexpr ((Rule::k_modes & Layout::k_present & k_dithers) != 0) {
      if ((modes & k_dithers) != 0) {
        dither(at);
      }
    }
    // The parameter comes last, since it waits for the longest chain of arithmetic.
    ((k_operand > Operand::copy ? store<k_operand>(at) : void()), ...);
    store<Operand::p>(at);
    store<Operand::copy>(at);
  }

  // Lanes from `count` on hold padding.
  OPKILN_INLINE simd::Floats term(Term which, i64 count) const {
    if (__builtin_expect(count >= k_stride, 1)) {
      return combine(Rule::k_reduction, a[which], b[which]);
    }
    const simd::Floats zero = 0;
    return combine(Rule::k_reduction, simd::first_lanes(count) ? a[which] : zero,
                   simd::first_lanes(count - simd::k_lanes) ? b[which] : zero);
  }
};

template <class Rule, class Layout, class Step>
OPKILN_INLINE Totals run_vectors(const Step step, const Item& item, i64 begin, i64 end) {
  constexpr Reduction reduction = Rule::k_reduction;
  Strides<Rule, Layout, 0, 1, 2, 3, 4, 5, 6> strides(item);
  Pair totals{0, 0};
  for (i64 at = begin; at < end; at += k_stride) {
    if constexpr (reduction != Reduction::none) {
      strides.a[k_second_term] = strides.b[k_second_term] = 0;
    }
    strides.apply(step, at);
    if constexpr (reduction != Reduction::none) {
      totals = {combine(reduction, totals.a, strides.term(k_first_term, end - at)),
                combine(reduction, totals.b, strides.term(k_second_term, end - at))};
    }
  }
  Totals result{0, 0};
  if constexpr (reduction != Reduction::none) {
    for (int lane = 0; lane < simd::k_lanes; ++lane) {
      result = combine(reduction, result, {totals.a[lane], totals.b[lane]});
    }
  }
  return result;
}

template <class Rule>
Totals vector_loop(const void* rule, const Item& item, i64 begin, i64 end) {
  const auto step = static_cast<const Rule*>(rule)->template prepare<float>(item.position);
  return run_vectors<Rule, Layout<~0U, AnyFormat>>(step, item, begin, end);
}

}  // namespace opkiln
