// The norms' arithmetic on a row's statistics.
#pragma once

#include "problem.h"
#include "rowwise/block.cuh"

namespace opkiln {
namespace norm {

OPKILN_DEVICE float inverse_sqrt(float value) { return fast_rsqrt(value); }
OPKILN_DEVICE double inverse_sqrt(double value) { return 1 / sqrt(value); }

OPKILN_DEVICE float invert_weight(float weight) { return fast_reciprocal(weight); }
OPKILN_DEVICE double invert_weight(double weight) { return 1 / weight; }

// Rounding can take the difference below zero. A NaN passes through.
template <class Real>
OPKILN_DEVICE Real variance_of(Real mean_square, Real mean) {
  const Real variance = mean_square - mean * mean;
  return variance < 0 ? 0 : variance;
}

// Replaces each of a thread's sums by the mean over its row. The whole block must call it.
template <class Real>
class RowMeans {
 public:
  OPKILN_DEVICE explicit RowMeans(int width) : m_inverse_width(Real(1) / width) {}

  template <int Count>
  OPKILN_DEVICE void operator()(Real (&sums)[Count]) {
    m_reduce(sums);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sums[i] *= m_inverse_width;
    }
  }

 private:
  Real m_inverse_width;
  RowReduction<Real> m_reduce;
};

// The type of the rows that are normalised. A fused kernel names it as `Sum`, and looks at a call's
// residual and Affinity. For the others `Sum` is void.
template <class T, class Sum>
struct Fusion {
  using Held = Sum;
  static constexpr bool k_is_on = true;
};

template <class T>
struct Fusion<T, void> {
  using Held = T;
  static constexpr bool k_is_on = false;
};

}  // namespace norm
}  // namespace opkiln
