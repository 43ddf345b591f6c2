// The element-wise rules other than Adam. rule.h says what a rule is.
#pragma once

#include "adam_rule.h"

namespace opkiln {

// The operands of an optimizer with the given state.
template <u32 k_state>
struct Optimizer : Operand {
  static constexpr u32 k_reads = k_p | k_g | k_state;
  static constexpr u32 k_modes = k_follows | k_dithers;
  static constexpr u32 k_writes = k_p | k_copy | k_unscaled | k_state;
  static constexpr Reduction k_reduction = Reduction::none;
};

// m is the momentum buffer.
struct Sgd : Optimizer<k_m> {
  Descent descent;
  double momentum;
  double dampening;
  bool nesterov;
  bool first_step;

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    Average<S> buffer;
    S rate;
    bool nesterov, first_step;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V gradient = descent.gradient(x);
      x[m] = first_step ? gradient : buffer(x[m], gradient);
      descent.descend(x, nesterov ? gradient + x[m] * buffer.old_share : x[m], rate);
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& /*position*/) const {
    const double lr = descent.lr.get();
    return {descent.prepare<S>(lr), {S(momentum), S(1 - dampening)}, S(lr), nesterov, first_step};
  }
};

struct Lion : Optimizer<k_m> {
  Descent descent;
  double beta1;
  double beta2;
  double sign_of_zero;

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    Average<S> blend, first;
    S rate, sign_of_zero;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V gradient = descent.gradient(x);
      const V mix = blend(x[m], gradient);
      // The last case is zero or NaN, and a NaN is passed on.
      descent.descend(x, mix > 0 ? V(1) : (mix < 0 ? V(-1) : mix + sign_of_zero), rate);
      x[m] = first(x[m], gradient);
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& /*position*/) const {
    const double lr = descent.lr.get();
    return {descent.prepare<S>(lr), average<S>(beta1), average<S>(beta2), S(lr), S(sign_of_zero)};
  }
};

// v is the sum of squared gradients.
struct Adagrad : Optimizer<k_v> {
  Descent descent;
  double eps;
  double lr_decay;
  bool decay_only_sum;  // DeepSpeed's way: weight decay enters the sum, but not the numerator.

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    S rate, eps;
    bool decay_only_sum;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V gradient = descent.gradient(x);
      x[v] += gradient * gradient;
      const V numerator = decay_only_sum ? x[g] * descent.multiplier : gradient;
      descent.descend(x, quotient(numerator, root(x[v]) + eps), rate);
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    const double lr = descent.lr.get() / (1 + (position.step_number - 1) * lr_decay);
    return {descent.prepare<S>(lr), S(lr), S(eps), decay_only_sum};
  }
};

// LAMB's ratio of a parameter's norm to its update's.
struct Trust {
  const Totals* squares;  // For each tensor. Null makes every ratio 1.
  double lowest;
  double highest;

  OPKILN_RULE double ratio(i64 index) const {
    if (squares == nullptr || squares[index].first == 0 || squares[index].second == 0) {
      return 1;
    }
    const double ratio = root(squares[index].first / squares[index].second);
    return ratio < lowest ? lowest : (ratio > highest ? highest : ratio);
  }
};

// `extra` receives the update, before the rate and the ratio.
struct Lamb : Optimizer<k_m | k_v> {
  static constexpr u32 k_writes = Optimizer::k_writes | k_extra;

  Descent descent;
  Moments moments;
  bool grad_averaging;
  bool eps_inside_sqrt;
  Scalar grad_norm;
  double max_grad_norm;
  Numbers decays;  // For each tensor, in place of descent.weight_decay.
  Trust trust;

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    Average<S> first, second;
    S rate, first_gain, second_gain, inner_eps, outer_eps, decay;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V gradient = descent.gradient(x);
      x[m] = first(x[m], gradient);
      x[v] = second.of_square(x[v], gradient);
      const V spread = root(x[v] + inner_eps) * second_gain + outer_eps;
      x[extra] = quotient(x[m] * first_gain, spread) + x[p] * decay;
      x[k_first_term] = x[p] * x[p];
      x[k_second_term] = x[extra] * x[extra];
      x[p] = rate != 0 ? x[p] - x[extra] * rate : x[p];
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    const double step = position.step_number;
    const double norm = grad_norm.get();
    const double decay = decays.exist() ? decays.get(position.index) : descent.weight_decay;
    const double correction = moments.correction(moments.beta2, step);
    Descent::Step<S> clipped = descent.prepare<S>(0);
    clipped.multiplier *= S(norm > max_grad_norm ? max_grad_norm / norm : 1);
    return {clipped,
            {S(moments.beta1), S(grad_averaging ? 1 - moments.beta1 : 1)},
            average<S>(moments.beta2),
            S(descent.lr.get() * trust.ratio(position.index)),
            S(1 / moments.correction(moments.beta1, step)),
            S(1 / root(correction)),
            S(eps_inside_sqrt ? moments.eps * correction : 0),
            S(eps_inside_sqrt ? 0 : moments.eps),
            S(descent.decoupled ? decay : 0)};
  }
};

// LAMB's first pass. It writes nothing and the second pass computes the update again, which moves
// about as many bytes as storing it would, needs no buffer and loses no precision.
struct LambNorms : Lamb {
  static constexpr u32 k_modes = k_follows;
  static constexpr u32 k_writes = 0;
  static constexpr Reduction k_reduction = Reduction::sum;
};

// The second half of LAMB for callers that bring the update, in g's place, and both norms.
struct TrustedUpdate : Operand {
  static constexpr u32 k_reads = k_p | k_g;
  static constexpr u32 k_modes = 0;
  static constexpr u32 k_writes = k_p;
  static constexpr Reduction k_reduction = Reduction::none;

  double lr;
  bool adapts;
  Numbers p_norms;
  Numbers update_norms;

  template <class S>
  struct Step {
    S rate;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      x[p] -= x[g] * rate;
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    const double p_norm = p_norms.get(position.index);
    const double update_norm = update_norms.get(position.index);
    return {S(adapts && p_norm != 0 && update_norm != 0 ? lr * p_norm / update_norm : lr)};
  }
};

// Undoes an AdamW step, given its gradient.
struct AdamRollback : Operand {
  static constexpr u32 k_reads = k_p | k_g | k_m | k_v;
  static constexpr u32 k_modes = 0;
  static constexpr u32 k_writes = k_p | k_m | k_v;
  static constexpr Reduction k_reduction = Reduction::none;

  Adam adam;

  template <class S>
  struct Step {
    Adam::Step<S> adam;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V direction = quotient(x[m], root(x[v]) + adam.eps);
      const V before = (x[p] + direction * adam.rate) / adam.descent.keep;
      x[p] = before * S(0) == 0 ? before : V(0);
      x[m] = (x[m] - x[g] * adam.first.new_share) / adam.first.old_share;
      // Rounding may leave a sum of squares just under zero, and its root would be NaN.
      const V squares = (x[v] - x[g] * adam.second.new_share * x[g]) / adam.second.old_share;
      x[v] = squares < 0 ? V(0) : squares;
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    return {adam.prepare<S>(position)};
  }
};

// The second moment is one running norm for each tensor.
struct Novograd : Operand {
  static constexpr u32 k_reads = k_p | k_g | k_m;
  static constexpr u32 k_modes = 0;
  static constexpr u32 k_writes = k_p | k_m;
  static constexpr Reduction k_reduction = Reduction::none;

  Descent descent;
  Moments moments;
  bool grad_averaging;
  Numbers norms;

  template <class S>
  struct Step {
    Descent::Step<S> descent;
    Average<S> first;
    S rate;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      x[m] = first(x[m], descent.gradient(x));
      descent.descend(x, x[m], rate);
    }
  };

  // With decay inside the moment the gradient is normalised; otherwise the moment is.
  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& position) const {
    const double lr = descent.lr.get();
    const double step = position.step_number;
    const double spread =
        norms.get(position.index) / root(moments.correction(moments.beta2, step)) + moments.eps;
    Step<S> result{descent.prepare<S>(lr),
                   {S(moments.beta1), S(grad_averaging ? 1 - moments.beta1 : 1)},
                   S(lr / moments.correction(moments.beta1, step))};
    (descent.decoupled ? result.rate : result.descent.multiplier) /= S(spread);
    return result;
  }
};

// out = a * x + b * y, where y may be absent.
struct Axpby {
  enum Index { in_x, in_y, out = Operand::m };
  static constexpr u32 k_reads = 1U << in_x | 1U << in_y;
  static constexpr u32 k_modes = 0;
  static constexpr u32 k_writes = 1U << out;
  static constexpr Reduction k_reduction = Reduction::check;

  double a;
  double b;
  bool check_x;
  bool check_y;

  template <class S>
  struct Step {
    S a, b;
    bool check_x, check_y;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      x[out] = x[in_x] * a + x[in_y] * b;
      x[k_first_term] = (check_x ? x[in_x] * S(0) : V(0)) + (check_y ? x[in_y] * S(0) : V(0));
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& /*position*/) const {
    return {S(a), S(b), check_x, check_y};
  }
};

// The sum of squares, or the largest magnitude, of a multiple of the one operand.
template <Reduction k_kind>
struct Measure {
  static constexpr u32 k_reads = 1;
  static constexpr u32 k_modes = 0;
  static constexpr u32 k_writes = 0;
  static constexpr Reduction k_reduction = k_kind;

  Scalar factor;

  template <class S>
  struct Step {
    S factor;

    template <class V>
    OPKILN_RULE void operator()(V* x) const {
      const V value = x[0] * factor;
      x[k_first_term] = k_kind == Reduction::sum ? value * value : (value < 0 ? -value : value);
    }
  };

  template <class S>
  OPKILN_RULE Step<S> prepare(const Position& /*position*/) const {
    return {S(factor.get())};
  }
};

struct Squares : Measure<Reduction::sum> {};
struct Largest : Measure<Reduction::largest> {};

}  // namespace opkiln
