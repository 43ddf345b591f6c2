// Work on a few numbers for each tensor. A job is called once with each index, on the device that
// holds the numbers, so that the host never waits for them.
#pragma once

#include "rules.h"

namespace opkiln {

struct AdvanceSteps {
  static constexpr int k_capacity = 240;

  Scalar skip;
  Numbers steps[k_capacity];

  OPKILN_RULE void operator()(i64 index) const {
    if (skip.get() == 0) {
      const Numbers step = steps[index];
      step.set(step.get() + 1);
    }
  }
};

// The last of the totals is that of all tensors.
struct WriteNorms {
  const Totals* squares;
  i64 tensors;
  Numbers each;
  Numbers total;

  OPKILN_RULE void operator()(i64 index) const {
    if (index < tensors) {
      each.set(root(squares[index].first), index);
    } else {
      total.set(root(squares[index].first));
    }
  }
};

struct CopyTotals {
  const Totals* from;
  Totals* to;

  OPKILN_RULE void operator()(i64 index) const { to[index] = from[index]; }
};

struct WriteRatios {
  Scalar skip;
  Trust trust;
  Numbers ratios;

  OPKILN_RULE void operator()(i64 index) const {
    if (skip.get() == 0) {
      ratios.set(trust.ratio(index), index);
    }
  }
};

// Moves NovoGrad's running norms towards those of the gradients.
struct BlendNorms {
  const Totals* measures;
  Numbers norms;
  double beta2;
  bool is_largest;

  OPKILN_RULE void operator()(i64 index) const {
    const double old = norms.get(index);
    const double blend =
        average<double>(beta2)(is_largest ? old : old * old, measures[index].first);
    norms.set(is_largest ? blend : root(blend), index);
  }
};

struct UpdateLossScale {
  Numbers scale;
  Numbers growth_tracker;
  Numbers hysteresis_tracker;
  Scalar found_inf;
  double growth_factor;
  double backoff_factor;
  double growth_interval;
  double hysteresis;

  OPKILN_RULE void operator()(i64 /*index*/) const {
    if (found_inf.get() != 0) {
      hysteresis_tracker.set(hysteresis_tracker.get() - 1);
      growth_tracker.set(0);
      if (hysteresis_tracker.get() <= 0) {
        scale.set(scale.get() * backoff_factor);
      }
      return;
    }
    hysteresis_tracker.set(hysteresis);
    growth_tracker.set(growth_tracker.get() + 1);
    if (growth_tracker.get() >= growth_interval) {
      growth_tracker.set(0);
      const double grown = scale.get() * growth_factor;
      if (is_finite(static_cast<float>(grown))) {
        scale.set(grown);
      }
    }
  }
};

}  // namespace opkiln
