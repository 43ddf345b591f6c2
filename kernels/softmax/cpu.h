// Softmax on the CPU. Real is the type of the arithmetic and T that of the row. The pass with the
// most arithmetic prefetches the next row, so that the memory bus stays busy.
#pragma once

#include "problem.h"
#include "rowwise/cpu_tasks.h"

namespace opkiln::softmax::cpu {

using namespace rowwise::cpu;

// For exponents up to 0. A Taylor series gives the fraction's power, with enough terms for a result
// of type T. A result that would be subnormal is zero, and a NaN passes through.
template <class Real, class T>
OPKILN_INLINE Values<Real> power_of_two(Values<Real> exponent) {
  constexpr bool k_is_float = sizeof(Real) == sizeof(float);
  constexpr int k_fraction_bits = k_is_float ? 23 : 52;
  constexpr Real k_bias = k_is_float ? 127 : 1023;
  constexpr int k_terms =
      __is_same(T, UnorderedBfloat16) ? 4 : (sizeof(T) == 2 ? 5 : (k_is_float ? 7 : 13));
  using Bits = decltype(exponent < exponent);
  // Adding this leaves the biased whole exponent in the lowest bits.
  constexpr Real k_rounder = Real(3L << (k_fraction_bits - 1)) + k_bias;
  exponent = exponent < -k_bias ? -k_bias : exponent;
  const Values<Real> rounded = exponent + k_rounder;
  const Values<Real> fraction = exponent - (rounded - k_rounder);
  double coefficients[k_terms + 1] = {1};
#pragma unroll
  for (int term = 1; term <= k_terms; ++term) {
    coefficients[term] = coefficients[term - 1] * 0.6931471805599453 / term;
  }
  Values<Real> power = static_cast<Real>(coefficients[k_terms]);
#pragma unroll
  for (int term = k_terms - 1; term >= 0; --term) {
    power = power * fraction + static_cast<Real>(coefficients[term]);
  }
  return power * simd::bit_cast<Values<Real>>(simd::bit_cast<Bits>(rounded) << k_fraction_bits);
}

// Signed scores, with -inf where the mask or the row's end hides them.
template <class Real, bool Tail, class T>
OPKILN_INLINE Values<Real> scores_of(Lanes<Real, Tail> lanes, const T* x, const u8* mask,
                                     Real sign) {
  constexpr Real k_hidden = -__builtin_inff();
  Values<Real> scores = lanes.load(x) * sign;
  if constexpr (Tail || sizeof(Real) == sizeof(double)) {
#pragma clang loop unroll(disable)
    for (i64 lane = 0; lane < lanes.k_count; ++lane) {
      if (lane >= lanes.count || (mask != nullptr && mask[lanes.column + lane] != 0)) {
        scores[lane] = k_hidden;
      }
    }
  } else if (mask != nullptr) {
    simd::Masks low;
    simd::Masks high;
    if constexpr (__is_same(T, UnorderedBfloat16)) {
      simd::Vector<u16> pairs;
      __builtin_memcpy(&pairs, mask + lanes.column, sizeof pairs);
      low = __builtin_convertvector(pairs, simd::Masks) & 0xff;
      high = __builtin_convertvector(pairs, simd::Masks) >> 8;
    } else {
      simd::Vector<u8> bytes[2];
      __builtin_memcpy(bytes, mask + lanes.column, sizeof bytes);
      low = __builtin_convertvector(bytes[0], simd::Masks);
      high = __builtin_convertvector(bytes[1], simd::Masks);
    }
    scores = lanes.join(low == 0 ? scores.lo : k_hidden, high == 0 ? scores.hi : k_hidden);
  }
  return scores;
}

// `powers` has room for a row and the rest of its last vector.
template <class Real, class T>
void forward_row(const Forward& call, i64 row, Real* powers, bool streams) {
  constexpr i64 k_count = Lanes<Real, false>::k_count;
  const Visibility& visibility = call.visibility;
  const i64 width = call.width;
  const i64 visible = visibility.columns_of(row, call.width);
  const u8* const mask = visibility.mask == nullptr ? nullptr : visibility.mask_of(row);
  const auto* const x = static_cast<const T*>(call.x.data) + row * width;
  auto* const y = static_cast<T*>(call.y.data) + row * width;
  const Real sign = call.sign;

  Values<Real> maxima = -__builtin_inff();
  for_each_lanes<Real>(0, visible, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    const Values<Real> scores = scores_of(lanes, x, mask, sign);
    Lanes<Real, false>{lanes.column}.store(powers, scores);
    maxima = scores > maxima ? scores : maxima;
  });
  Real maximum = __builtin_reduce_max(maxima);
  maximum = maximum == -__builtin_inff() ? 0 : maximum;

  const i64 padded = ceil_div(visible, k_count) * k_count;
  const auto steepness = static_cast<Real>(call.steepness);
  Real sum[1];
  row_sums(padded, sum, [&](auto lanes, auto& sums) OPKILN_INLINE_LAMBDA {
    prefetch(lanes, x + width);
    const auto power = power_of_two<Real, T>((lanes.load(powers) - maximum) * steepness);
    lanes.store(powers, power);
    sums[0] += power;
  });

  const Real factor = sum[0] == 0 ? 0 : 1 / sum[0];
  for_each_lanes<Real>(0, visible, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    lanes.output(y, Lanes<Real, false>{lanes.column}.load(powers) * factor, streams);
  });
  // A row with a NaN is NaN throughout, as it is in torch.
  const Values<Real> future = factor * 0;
  const auto fill = [&](auto lanes) OPKILN_INLINE_LAMBDA { lanes.output(y, future, streams); };
  for_each_lanes<Real>(visible, smaller(padded, width), fill);
  for_each_lanes<Real>(padded, width, fill);
}

template <class Real, class T>
void backward_row(const Backward& call, i64 row, bool streams) {
  const i64 width = call.width;
  const auto* const dy = static_cast<const T*>(call.dy.data) + row * width;
  const auto* const y = static_cast<const T*>(call.y.data) + row * width;
  auto* const dx = static_cast<T*>(call.dx.data) + row * width;
  const auto scale = static_cast<Real>(call.scale);
  Real sum[1];
  row_sums(width, sum, [&](auto lanes, auto& sums) OPKILN_INLINE_LAMBDA {
    sums[0] += lanes.load(dy) * lanes.load(y);
  });
  for_each_lanes<Real>(0, width, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    prefetch(lanes, dy + width);
    prefetch(lanes, y + width);
    lanes.output(dx, (lanes.load(dy) - sum[0]) * lanes.load(y) * scale, streams);
  });
}

template <class Real>
void forward(const Context& context, const Forward& call) {
  const auto run_row =
      specialise<Real>(call.x.type, [](auto type) { return &forward_row<Real, decltype(type)>; });
  const Buffers<Real> buffers(context, context.threads, call.width);
  // A causal row ends in the middle of a cache line, which would then be written both ways.
  const bool streams = call.visibility.queries == 0 && is_streamed(call.y, call.rows, call.width);
  for_each_row(context, buffers ? call.rows : 0, call.width,
               [&](i64 row, i32 thread) { run_row(call, row, buffers[thread], streams); });
}

template <class Real>
void backward(const Context& context, const Backward& call) {
  const auto run_row =
      specialise<Real>(call.y.type, [](auto type) { return &backward_row<Real, decltype(type)>; });
  const bool streams = is_streamed(call.dx, call.rows, call.width);
  for_each_row(context, call.rows, call.width,
               [&](i64 row, i32 /*thread*/) { run_row(call, row, streams); });
}

}  // namespace opkiln::softmax::cpu
