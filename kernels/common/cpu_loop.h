// Applies a rule to a range of one item, in float vectors.
#pragma once

#include "adam_rule.h"
#include "simd.h"

namespace opkiln {

// Loops advance by two vectors, which halves the cost of choosing a conversion at run time.
constexpr i64 k_stride = 2 * simd::k_lanes;

// Works on [begin, end), and may touch memory up to the next multiple of k_stride.
using Loop = Totals (*)(const void* rule, const Item& item, i64 begin, i64 end);

struct Pair {
  simd::Floats a, b;
};

// Any mix of formats. The branches go the same way throughout a tensor, so they cost little.
struct MixedFormats {
  template <class T>
  static OPKILN_INLINE Pair load_as(const void* data, i64 at) {
    const T* from = static_cast<const T*>(data) + at;
    return {simd::load(from), simd::load(from + simd::k_lanes)};
  }

  template <class T>
  static OPKILN_INLINE void store_as(void* data, i64 at, Pair x) {
    simd::store(static_cast<T*>(data) + at, x.a);
    simd::store(static_cast<T*>(data) + at + simd::k_lanes, x.b);
  }

  static OPKILN_INLINE Pair load(const void* data, Format format, i64 at) {
    if (format == Format::float32) {
      return load_as<float>(data, at);
    }
    if (format == Format::none) {
      return {0, 0};
    }
    return format == Format::bfloat16 ? load_as<bfloat16>(data, at) : load_as<half>(data, at);
  }

  static OPKILN_INLINE void store(void* data, Format format, i64 at, Pair x) {
    if (format == Format::float32) {
      store_as<float>(data, at, x);
    } else if (format == Format::bfloat16) {
      store_as<bfloat16>(data, at, x);
    } else if (format == Format::float16) {
      store_as<half>(data, at, x);
    }
  }
};

// When all operands are bfloat16, the order of lanes is free. Taking the even elements as one
// vector and the odd ones as the other needs no shuffle, and rounds both at once.
struct OnlyBfloat16 {
  static OPKILN_INLINE Pair load(const void* data, Format /*format*/, i64 at) {
    simd::Words both;
    __builtin_memcpy(&both, static_cast<const char*>(data) + 2 * at, sizeof both);
    return {simd::bit_cast<simd::Floats>(both << 16),
            simd::bit_cast<simd::Floats>(both & 0xffff0000U)};
  }

  static OPKILN_INLINE void store(void* data, Format /*format*/, i64 at, Pair x) {
    const simd::Words both = round(x.a) >> 16 | (round(x.b) & 0xffff0000U);
    __builtin_memcpy(static_cast<char*>(data) + 2 * at, &both, sizeof both);
  }

  // A NaN made from bfloat16 inputs and finite coefficients has no low bits to carry.
  static OPKILN_INLINE simd::Words round(simd::Floats x) {
    const auto bits = simd::bit_cast<simd::Words>(x);
    return bits + 0x7fffU + (bits >> 16 & 1U);
  }
};

template <class Rule, class Formats, u32 k_present, int... k>
OPKILN_INLINE Totals run_vectors(const Rule& rule, const Item& item, i64 begin, i64 end) {
  constexpr u32 reads = Rule::k_reads & k_present;
  constexpr u32 writes = Rule::k_writes & k_present;
  const auto step = rule.template prepare<float>(item);
  // Copies, so that stores cannot be thought to change them.
  void* const data[] = {item.data[k]...};
  const Format formats[] = {item.formats[k]...};
  Pair totals{0, 0};
  for (i64 at = begin; at < end; at += k_stride) {
    simd::Floats a[k_slots] = {};
    simd::Floats b[k_slots] = {};
    const auto take = [&](int operand, Pair x) { a[operand] = x.a, b[operand] = x.b; };
    ((reads >> k & 1 ? take(k, Formats::load(data[k], formats[k], at)) : void()), ...);
    step(a);
    step(b);
    ((writes >> k & 1 && k != Operand::copy ? Formats::store(data[k], formats[k], at, {a[k], b[k]})
                                            : void()),
     ...);
    if (writes & k_copy && formats[Operand::copy] != Format::none) {
      Formats::store(data[Operand::copy], formats[Operand::copy], at,
                     Formats::load(data[Operand::p], formats[Operand::p], at));
    }
    if constexpr (Rule::k_reduction != Reduction::none) {
      const auto both = [&](Term term) {
        const simd::Floats zero = 0;
        return combine(Rule::k_reduction, simd::first_lanes(end - at) ? a[term] : zero,
                       simd::first_lanes(end - at - simd::k_lanes) ? b[term] : zero);
      };
      totals = {combine(Rule::k_reduction, totals.a, both(k_first_term)),
                combine(Rule::k_reduction, totals.b, both(k_second_term))};
    }
  }
  Totals result{0, 0};
  if constexpr (Rule::k_reduction != Reduction::none) {
#pragma clang loop unroll(disable)
    for (int lane = 0; lane < simd::k_lanes; ++lane) {
      result = combine(Rule::k_reduction, result, {totals.a[lane], totals.b[lane]});
    }
  }
  return result;
}

// k_present names the operands that the items may have; code for the others is left out.
template <class Rule, class Formats = MixedFormats, u32 k_present = ~0U>
Totals vector_loop(const void* rule, const Item& item, i64 begin, i64 end) {
  return run_vectors<Rule, Formats, k_present, 0, 1, 2, 3, 4, 5, 6>(*static_cast<const Rule*>(rule),
                                                                    item, begin, end);
}

// Adam on bfloat16 alone is bound by arithmetic, not by memory, so it has a loop of its own.
template <u32 k_present>
Totals adam_loop(const void* rule, const Item& item, i64 begin, i64 end) {
  constexpr u32 plain = k_p | k_g | k_m | k_v;
  bool is_plain = static_cast<const Adam*>(rule)->descent.inv_scale.format == Format::none;
#pragma clang loop unroll(disable)
  for (int operand = 0; operand < k_max_operands; ++operand) {
    is_plain &= item.formats[operand] == (plain >> operand & 1 ? Format::bfloat16 : Format::none);
  }
  return is_plain ? vector_loop<Adam, OnlyBfloat16, plain>(rule, item, begin, end)
                  : vector_loop<Adam, MixedFormats, k_present>(rule, item, begin, end);
}

}  // namespace opkiln
