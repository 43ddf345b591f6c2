// Adam's usual cases have loops of their own, with fewer instructions between them and the memory.
#pragma once

#include "adam_rule.h"
#include "cpu_loop.h"

namespace opkiln {

// When all operands are bfloat16, the order of lanes is free. Taking the even elements as one
// vector and the odd ones as the other needs no shuffle, and rounds both at once.
template <bool k_at_random>
struct Interleaved {
  using Halves = u16 __attribute__((ext_vector_type(k_stride)));

  struct Noise {
    simd::Words even, odd;
  };

  static OPKILN_INLINE Noise noise(u32 seed, i64 at, Pair gradient) {
    if constexpr (k_at_random) {
      const simd::Words even =
          simd::bit_cast<simd::Words>(simd::lane_numbers()) * 2 + static_cast<u32>(at);
      return {noise_at(seed, even, simd::bit_cast<simd::Words>(gradient.a)),
              noise_at(seed, even + 1, simd::bit_cast<simd::Words>(gradient.b))};
    }
    return {0, 0};
  }

  static OPKILN_INLINE void load(const void* data, i64 at, simd::Floats& even, simd::Floats& odd) {
    const bfloat16* from = static_cast<const bfloat16*>(data) + at;
    prefetch(from);
    simd::Words both;
    __builtin_memcpy(&both, static_cast<const void*>(from), sizeof both);
    even = simd::bit_cast<simd::Floats>(both << 16);
    odd = simd::bit_cast<simd::Floats>(both & 0xffff0000U);
  }

  // A NaN made from bfloat16 inputs and finite coefficients has no low bits to round up.
  static OPKILN_INLINE void store(void* data, i64 at, Pair x, int operand, const Noise& noise) {
    auto even = simd::bit_cast<simd::Words>(x.a);
    auto odd = simd::bit_cast<simd::Words>(x.b);
    if constexpr (k_at_random) {
      even += share_of(operand, noise.even);
      odd += share_of(operand, noise.odd);
    }
    auto high = simd::bit_cast<Halves>(even >> 16 | (odd & 0xffff0000U));
    if constexpr (!k_at_random) {
      const auto low = simd::bit_cast<Halves>((even & 0xffffU) | odd << 16);
      // Taking one from `low` where `high` is even turns a tie into a round down.
      high += __builtin_elementwise_sub_sat(low, ~high & 1) >> 15;
    }
    __builtin_memcpy(static_cast<char*>(data) + 2 * at, &high, sizeof high);
  }
};

// The step of a plain Adam, with the gradient's multiplier moved into the averages.
OPKILN_INLINE Adam::Step<float> plain(Adam::Step<float> step) {
  const float multiplier = step.descent.multiplier;
  step.first.new_share *= multiplier;
  step.second.new_share *= multiplier * multiplier;
  step.descent.multiplier = 1;
  step.descent.has_l2 = false;
  step.amsgrad = false;
  return step;
}

// This loop is bound by arithmetic, not by memory. It moves the parameters one stride behind the
// moments, so that instructions which wait for a root and a division do not fill the core's queues.
template <bool k_at_random>
__attribute__((noinline)) void run_bfloat16_adam(const Adam::Step<float>& general, const Item& item,
                                                 i64 begin, i64 end) {
  using Codec = Interleaved<k_at_random>;
  const Adam::Step<float> step = plain(general);
  const u32 seed = k_at_random ? seed_of(item) : 0;
  void* const p = item.data[Operand::p];
  const void* const g = item.data[Operand::g];
  void* const m = item.data[Operand::m];
  void* const v = item.data[Operand::v];
  struct Pending {
    Pair direction;
    typename Codec::Noise noise;
  };
  const auto move_moments = [&](i64 at) __attribute__((always_inline)) {
    simd::Floats even[k_slots];
    simd::Floats odd[k_slots];
    even[Operand::p] = odd[Operand::p] = even[Operand::extra] = odd[Operand::extra] = 0;
    Codec::load(g, at, even[Operand::g], odd[Operand::g]);
    Codec::load(m, at, even[Operand::m], odd[Operand::m]);
    Codec::load(v, at, even[Operand::v], odd[Operand::v]);
    const Pending pending{
        {step.direction(even), step.direction(odd)},
        Codec::noise(seed, at, {even[Operand::unscaled], odd[Operand::unscaled]})};
    Codec::store(m, at, {even[Operand::m], odd[Operand::m]}, Operand::m, pending.noise);
    Codec::store(v, at, {even[Operand::v], odd[Operand::v]}, Operand::v, pending.noise);
    return pending;
  };
  const auto move_parameters = [&](i64 at, const Pending& pending) __attribute__((always_inline)) {
    static_assert(Operand::p == 0);
    Pair x;
    Codec::load(p, at, x.a, x.b);
    step.descent.descend(&x.a, pending.direction.a, step.rate);
    step.descent.descend(&x.b, pending.direction.b, step.rate);
    Codec::store(p, at, x, Operand::p, pending.noise);
  };
  Pending pending = move_moments(begin);
  i64 at = begin;
  for (; at + k_stride < end; at += k_stride) {
    const Pending next = move_moments(at + k_stride);
    move_parameters(at, pending);
    pending = next;
  }
  move_parameters(at, pending);
}

template <class Layout, bool k_is_plain>
__attribute__((noinline)) Totals run_adam(Adam::Step<float> step, const Item& item, i64 begin,
                                          i64 end) {
  step.amsgrad = step.amsgrad && (Layout::k_present & k_extra) != 0;
  return run_vectors<Adam, Layout>(k_is_plain ? plain(step) : step, item, begin, end);
}

// k_operands are the operands and modes that the other cases may have.
template <u32 k_operands>
Totals adam_loop(const void* rule, const Item& item, i64 begin, i64 end) {
  constexpr u32 basic = k_p | k_g | k_m | k_v;
  const Adam& adam = *static_cast<const Adam*>(rule);
  const auto step = adam.prepare<float>(item.position);
  u32 present = 0;
  u32 wide = 0;
  u32 brain = 0;
  for (int operand = 0; operand < k_max_operands; ++operand) {
    present |= static_cast<u32>(item.formats[operand] != Format::none) << operand;
    wide |= static_cast<u32>(item.formats[operand] == Format::float32) << operand;
    brain |= static_cast<u32>(item.formats[operand] == Format::bfloat16) << operand;
  }
  // Within this range, the multiplier can move into the averages without overflow or underflow.
  const float gain = __builtin_fabsf(step.descent.multiplier);
  const bool is_plain =
      !step.descent.has_l2 && gain >= 0x1p-24F && gain <= 0x1p24F && is_finite(step.rate);
  if (is_plain && present == basic && brain == basic && begin < end) {
    if ((item.modes & k_operands & k_dithers) != 0) {
      run_bfloat16_adam<(k_operands & k_dithers) != 0>(step, item, begin, end);
    } else {
      run_bfloat16_adam<false>(step, item, begin, end);
    }
    return {0, 0};
  }
  // Offloading: float32 weights here, and a bfloat16 model elsewhere.
  if (is_plain && present == (basic | k_copy) && brain == (k_g | k_copy) && wide == (basic ^ k_g)) {
    using Offload = Layout<basic | k_copy | (k_operands & k_follows), Typed<float>, k_g | k_copy,
                           Typed<bfloat16>>;
    return run_adam<Offload, true>(step, item, begin, end);
  }
  return run_adam<Layout<k_operands, AnyFormat>, false>(step, item, begin, end);
}

}  // namespace opkiln
