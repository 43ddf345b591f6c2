// What optimizers' rules are made of, and the rule for Adam.
#pragma once

#include "rule.h"

namespace opkiln {

// Shrinks gradients whose norm is above a limit.
struct Clip {
  Scalar norm;
  double limit;  // 0 for none.

  // As in torch's clip_grad_norm_, where a norm of NaN spreads to every gradient.
  OPKILN_RULE double factor() const {
    const double ratio = limit == 0 ? 1 : limit / (norm.get() + 1e-6);
    return ratio > 1 ? 1 : ratio;
  }
};

// What all optimizers share: how the gradient is scaled, and how the weights decay.
struct Descent {
  Scalar lr;
  Scalar inv_scale;
  double grad_multiplier;
  double weight_decay;
  bool decoupled;
  Clip clip;

  template <class S>
  struct Step {
    S inv_scale, multiplier, l2, keep;
    bool has_l2;

    template <class V>
    OPKILN_RULE V gradient(V* x) const {
      x[Operand::unscaled] = x[Operand::g] * inv_scale;
      const V g = x[Operand::g] * multiplier;
      // Zero times an infinite weight would spoil the moments.
      return has_l2 ? g + x[Operand::p] * l2 : g;
    }

    template <class V>
    OPKILN_RULE void descend(V* x, V direction, S rate) const {
      x[Operand::p] = direction * -rate + x[Operand::p] * keep;
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(double rate) const {
    const double unscale = inv_scale.get();
    return {S(unscale), S(unscale * grad_multiplier * clip.factor()),
            S(decoupled ? 0 : weight_decay), S(decoupled ? 1 - rate * weight_decay : 1),
            !decoupled && weight_decay != 0};
  }
};

// An exponential moving average.
template <class S>
struct Average {
  S old_share, new_share;

  template <class V>
  OPKILN_RULE V operator()(V average, V value) const {
    return value * new_share + average * old_share;
  }

  // The share comes first, since the square alone may overflow.
  template <class V>
  OPKILN_RULE V of_square(V average, V value) const {
    return value * new_share * value + average * old_share;
  }
};

template <class S>
OPKILN_RULE Average<S> average(double beta) {
  return {S(beta), S(1 - beta)};
}

struct Moments {
  double beta1;
  double beta2;
  double eps;
  bool bias_correction;

  // 1 - beta^step, by squaring: ops link no libm.
  OPKILN_RULE double correction(double beta, double step) const {
    double power = bias_correction ? 1 : 0;
    for (i64 rest = static_cast<i64>(step); rest > 0; rest >>= 1) {
      power *= (rest & 1) != 0 ? beta : 1;
      beta *= beta;
    }
    return 1 - power;
  }
};

// `extra` is AMSGrad's largest v so far.
struct Adam : Operand {
  static constexpr u32 k_reads = k_p | k_g | k_m | k_v | k_extra;
  static constexpr u32 k_modes = k_follows | k_dithers;
  static constexpr u32 k_writes = k_p | k_copy | k_unscaled | k_m | k_v | k_extra;
  static constexpr Reduction k_reduction = Reduction::none;

  Descent descent;
  Moments moments;
  bool amsgrad;

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    Average<S> first, second;
    S rate, eps;
    bool amsgrad;

    // Also advances the moments.
    template <class V>
    OPKILN_RULE V direction(V* x) const {
      const V gradient = descent.gradient(x);
      x[m] = first(x[m], gradient);
      x[v] = second.of_square(x[v], gradient);
      x[extra] = amsgrad ? (x[v] < x[extra] ? x[extra] : x[v]) : x[v];
      return quotient(x[m], root(x[extra]) + eps);
    }

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      descent.descend(x, direction(x), rate);
    }
  };

  // Both bias corrections are folded into the rate and eps.
  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    const double lr = descent.lr.get();
    const double step = position.step_number;
    const double spread = root(moments.correction(moments.beta2, step));
    return {descent.prepare<S>(lr),    average<S>(moments.beta1),
            average<S>(moments.beta2), S(lr * spread / moments.correction(moments.beta1, step)),
            S(moments.eps * spread),   amsgrad};
  }
};

}  // namespace opkiln
