// One row on the CPU. The first pass brings it into the cache; the second prefetches the next row,
// so that the memory bus stays busy. Real is the type of the arithmetic and T that of the row.
#pragma once

#include "problem.h"
#include "rowwise/cpu_tasks.h"

namespace opkiln::norm::cpu {

using namespace rowwise::cpu;

template <class Real>
struct Statistics {
  Real mean;
  Real rstd;
};

OPKILN_INLINE float inverse_sqrt(float value) { return 1 / __builtin_sqrtf(value); }
OPKILN_INLINE double inverse_sqrt(double value) { return 1 / __builtin_sqrt(value); }

template <class Real>
struct ForwardRow {
  const void* x;
  void* y;
  const Real* weight;
  const Real* bias;  // May be null unless Centered.
  i64 width;
  Real eps;
  bool streams;
  const void* residual;  // Null for neither.
  void* sum;
};

template <bool Centered, class Real, class T>
Statistics<Real> forward_row(ForwardRow<Real> row) {
  const auto* const given = static_cast<const T*>(row.x);
  const auto* const added = static_cast<const T*>(row.residual);
  auto* const sum = static_cast<T*>(row.sum);
  const T* const x = added != nullptr ? sum : given;
  auto* const y = static_cast<T*>(row.y);
  for_each_lanes<Real>(0, added != nullptr ? row.width : 0, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    prefetch(lanes, given + row.width);
    lanes.store_to_even(sum, lanes.load(given) + lanes.load(added));
  });

  // Moments about zero are accurate unless the mean is large. Then they are taken again, about the
  // mean, whose rounding error turns up as the residual.
  Real shift = 0;
  Real residual = 0;
  Real variance = 0;
#pragma clang loop unroll(disable)
  for (int pass = 0; pass == 0 || (pass == 1 && Centered && !(residual * residual <= variance));
       ++pass) {
    shift += residual;
    Real moments[2];
    row_means(row.width, moments, [&](auto lanes, auto& sums) OPKILN_INLINE_LAMBDA {
      const auto deviation = Centered ? lanes.trim(lanes.load(x) - shift) : lanes.load(x);
      sums[0] += deviation * deviation;
      sums[1] += deviation;
    });
    residual = Centered ? moments[1] : 0;
    variance = moments[0] - residual * residual;
  }
  const Real rstd = inverse_sqrt((variance < 0 ? 0 : variance) + row.eps);

  for_each_lanes<Real>(0, row.width, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    prefetch(lanes, x + row.width);
    if (added != nullptr) {
      prefetch(lanes, added + row.width);
    }
    const auto normalised =
        Centered ? (lanes.load(x) - shift) * rstd - residual * rstd : lanes.load(x) * rstd;
    const auto weight = lanes.load(row.weight);
    lanes.output(y,
                 Centered || row.bias != nullptr ? normalised * weight + lanes.load(row.bias)
                                                 : normalised * weight,
                 row.streams);
  });
  return {shift + residual, rstd};
}

template <class Real>
struct BackwardRow {
  const void* dy;
  const void* x;
  void* dx;
  const void* dsum;  // May be null.
  const Real* weight;
  Real* dweight;  // Running sums, or null for neither.
  Real* dbias;    // May be null unless Centered.
  i64 width;
  Real mean;  // The normalised row is (x - mean) * scale.
  Real scale;
  Real rstd;
  bool streams;
  bool recentre;  // Whether to make up for the mean's rounding error, if T is precise enough to
                  // show it.
};

template <bool Centered, class Real, class T>
void backward_row(BackwardRow<Real> row) {
  const auto* const dy = static_cast<const T*>(row.dy);
  const auto* const x = static_cast<const T*>(row.x);
  auto* const dx = static_cast<T*>(row.dx);
  const auto* const dsum = static_cast<const T*>(row.dsum);
  const Real mean = Centered ? row.mean : 0;

  Real means[3];
  row_means(row.width, means, [&](auto lanes, auto& sums) OPKILN_INLINE_LAMBDA {
    const auto deviation = lanes.load(x) - mean;
    const auto scaled = lanes.load(dy) * lanes.load(row.weight);
    sums[0] += scaled * deviation;
    sums[1] += scaled;
    sums[2] += lanes.trim(deviation);
  });
  const Real offset = Centered ? means[1] : 0;
  const Real residual = Centered && sizeof(T) > 2 && row.recentre ? means[2] : 0;
  const Real slope = (means[0] - residual * offset) * row.scale;

  for_each_lanes<Real>(0, row.width, [&](auto lanes) OPKILN_INLINE_LAMBDA {
    prefetch(lanes, x + row.width);
    prefetch(lanes, dy + row.width);
    const auto gradient = lanes.load(dy);
    const auto normalised = (lanes.load(x) - mean - residual) * row.scale;
    auto result = (gradient * lanes.load(row.weight) - offset - normalised * slope) * row.rstd;
    if (dsum != nullptr) {
      prefetch(lanes, dsum + row.width);
      result += lanes.load(dsum);
    }
    lanes.output(dx, result, row.streams);
    if (row.dweight != nullptr) {
      lanes.store(row.dweight, gradient * normalised + lanes.load(row.dweight));
      if (Centered || row.dbias != nullptr) {
        lanes.store(row.dbias, lanes.load(row.dbias) + gradient);
      }
    }
  });
}

}  // namespace opkiln::norm::cpu
