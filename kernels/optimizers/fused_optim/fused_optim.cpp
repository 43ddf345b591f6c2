// Optimizers and gradient utilities over lists of tensors, for the CPU and for CUDA.
// The help of adam explains the arguments that they share. Names with a leading underscore serve
// opkiln.torch or other frameworks' interfaces, and may change.
#include <opkiln/op.h>

#include "call.h"

using namespace opkiln;

namespace {

constexpr Kernel k_adam = OPKILN_KERNEL(Adam);
constexpr Kernel k_sgd = OPKILN_KERNEL(Sgd);
constexpr Kernel k_lion = OPKILN_KERNEL(Lion);
constexpr Kernel k_adagrad = OPKILN_KERNEL(Adagrad);
constexpr Kernel k_lamb_norms = OPKILN_KERNEL(LambNorms);
constexpr Kernel k_lamb = OPKILN_KERNEL(Lamb);
constexpr Kernel k_axpby = OPKILN_KERNEL(Axpby);
constexpr Kernel k_squares = OPKILN_KERNEL(Squares);
constexpr Kernel k_largest = OPKILN_KERNEL(Largest);
constexpr Kernel k_adam_rollback = OPKILN_KERNEL(AdamRollback);
constexpr Kernel k_novograd = OPKILN_KERNEL(Novograd);
constexpr Kernel k_trusted_update = OPKILN_KERNEL(TrustedUpdate);

OPKILN_COLD Lists optimizer_lists(TensorList& p, const TensorList& g, TensorList* copy_to,
                                  TensorList* unscaled_to, const List& m, const List& v = {},
                                  const List& extra = {}) {
  return {{{"p", &p},
           {"g", &g},
           {"copy_to", copy_to, true},
           {"unscaled_to", unscaled_to, true},
           m,
           v,
           extra}};
}

}  // namespace

/// One Adam or AdamW step, in place. With max_v it is AMSGrad.
///
///   m = beta1 * m + (1 - beta1) * g;  v = beta2 * v + (1 - beta2) * g * g
///   p -= lr * m' / (sqrt(v') + eps), where m' and v' are bias-corrected
///
/// The rest applies to all of this op's optimizers. The parameter p, its gradient g and its state
/// are tensors or lists of tensors, each float16, bfloat16, float32 or float64. They have equally
/// many elements, and are all contiguous or all dense with the same strides. Items that share
/// memory are updated in the order of the lists. Arithmetic is in float32, or in float64 where a
/// tensor is, and each result is rounded once, to nearest even. A GPU's float32 square roots and
/// divisions are within two units in the last place.
///
/// With adamw or decoupled, weight decay multiplies p by 1 - lr * weight_decay. Otherwise
/// weight_decay * p is added to the gradient. step counts from 1. grad_multiplier multiplies the
/// gradient as it is read. copy_to receives the new p in its own dtype; it may be g, or hold None.
///
/// So that the host need not wait for the GPU, these are tensors of one float32, float64, int32 or
/// int64 element, which the kernels read when they run. An input on the CPU is read at the call.
///
///   lr_tensor, step_tensor  replace lr and step
///   steps      replaces step with a list of each parameter's finished steps, and 1 is added to
///              each, so none may be listed twice
///   inv_scale  multiplies the gradient; the list unscaled_to, which may be g, gets the product
///   skip       makes the call change nothing if it is not 0
extern "C" OPKILN_COLD void adam(
    const Context& context, TensorList& p, const TensorList& g, TensorList& m, TensorList& v,
    long step = 0, double lr = 1e-3, double beta1 = 0.9, double beta2 = 0.999, double eps = 1e-8,
    double weight_decay = 0.0, bool adamw = true, double grad_multiplier = 1.0,
    TensorList* copy_to = nullptr, bool bias_correction = true, TensorList* max_v = nullptr,
    TensorList* steps = nullptr, const Tensor* step_tensor = nullptr,
    const Tensor* lr_tensor = nullptr, const Tensor* inv_scale = nullptr,
    TensorList* unscaled_to = nullptr, const Tensor* skip = nullptr,
    const Tensor* _grad_norm = nullptr, double _max_grad_norm = 0.0, bool _follows_copy = false,
    bool _stochastic = false, const Tensor* _salts = nullptr, bool _is_checked = false) {
  Call call(context, _is_checked);
  const Lists lists = call.with_modes(
      optimizer_lists(p, g, copy_to, unscaled_to, {"m", &m}, {"v", &v}, {"max_v", max_v}),
      _follows_copy, _stochastic, _salts);
  const Adam rule{{},
                  call.descent(lr, lr_tensor, inv_scale, grad_multiplier, weight_decay, adamw,
                               call.clip(_grad_norm, _max_grad_norm)),
                  call.moments(beta1, beta2, eps, bias_correction),
                  max_v != nullptr};
  call.skip_if(skip);
  call.count_steps(lists, bias_correction, step, step_tensor, steps);
  call.optimize(k_adam, &rule, lists);
}

/// One SGD step, in place. m is the momentum buffer, which first_step sets to the gradient.
///
///   m = momentum * m + (1 - dampening) * g
///   p -= lr * m, or with nesterov lr * (g + momentum * m)
extern "C" OPKILN_COLD void sgd(
    const Context& context, TensorList& p, const TensorList& g, TensorList* m = nullptr,
    double lr = 1e-3, double momentum = 0.0, double dampening = 0.0, double weight_decay = 0.0,
    bool nesterov = false, bool first_step = false, bool decoupled = false,
    double grad_multiplier = 1.0, TensorList* copy_to = nullptr, const Tensor* lr_tensor = nullptr,
    const Tensor* inv_scale = nullptr, TensorList* unscaled_to = nullptr,
    const Tensor* skip = nullptr, TensorList* _steps = nullptr, const Tensor* _grad_norm = nullptr,
    double _max_grad_norm = 0.0, bool _follows_copy = false, bool _stochastic = false,
    const Tensor* _salts = nullptr, bool _is_checked = false) {
  Call call(context, _is_checked);
  const bool has_momentum = momentum != 0;
  const Lists lists = call.with_modes(
      optimizer_lists(p, g, copy_to, unscaled_to, {"m", has_momentum ? m : nullptr}), _follows_copy,
      _stochastic, _salts);
  const Sgd rule{{},
                 call.descent(lr, lr_tensor, inv_scale, grad_multiplier, weight_decay, decoupled,
                              call.clip(_grad_norm, _max_grad_norm)),
                 momentum,
                 dampening,
                 nesterov,
                 first_step || !has_momentum};
  call.require(check_finite(context, "momentum", momentum) &&
               check_finite(context, "dampening", dampening));
  if (has_momentum && m == nullptr) {
    call.refuse(Failure::type, "m", "must be given unless momentum is 0");
  }
  call.skip_if(skip);
  call.count_steps(lists, _stochastic, 0, nullptr, _steps);
  call.optimize(k_sgd, &rule, lists);
}

/// One Lion step, in place. Its weight decay is always decoupled.
///
///   p -= lr * sign(beta1 * m + (1 - beta1) * g);  m = beta2 * m + (1 - beta2) * g
extern "C" OPKILN_COLD void lion(
    const Context& context, TensorList& p, const TensorList& g, TensorList& m, double lr = 1e-4,
    double beta1 = 0.9, double beta2 = 0.99, double weight_decay = 0.0,
    double grad_multiplier = 1.0, TensorList* copy_to = nullptr, const Tensor* lr_tensor = nullptr,
    const Tensor* inv_scale = nullptr, TensorList* unscaled_to = nullptr,
    const Tensor* skip = nullptr, double _sign_of_zero = 0.0, TensorList* _steps = nullptr,
    const Tensor* _grad_norm = nullptr, double _max_grad_norm = 0.0, bool _follows_copy = false,
    bool _stochastic = false, const Tensor* _salts = nullptr, bool _is_checked = false) {
  Call call(context, _is_checked);
  const Lists lists = call.with_modes(optimizer_lists(p, g, copy_to, unscaled_to, {"m", &m}),
                                      _follows_copy, _stochastic, _salts);
  const Lion rule{{},
                  call.descent(lr, lr_tensor, inv_scale, grad_multiplier, weight_decay, true,
                               call.clip(_grad_norm, _max_grad_norm)),
                  beta1,
                  beta2,
                  _sign_of_zero};
  call.require(check_fraction(context, "beta1", beta1) && check_fraction(context, "beta2", beta2));
  call.skip_if(skip);
  call.count_steps(lists, _stochastic, 0, nullptr, _steps);
  call.optimize(k_lion, &rule, lists);
}

/// One Adagrad step, in place. v is the sum of squared gradients. Only lr_decay needs the step.
///
///   v += g * g;  p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(v) + eps)
extern "C" OPKILN_COLD void adagrad(
    const Context& context, TensorList& p, const TensorList& g, TensorList& v, long step = 0,
    double lr = 1e-2, double eps = 1e-10, double weight_decay = 0.0, double lr_decay = 0.0,
    bool decoupled = false, double grad_multiplier = 1.0, TensorList* copy_to = nullptr,
    TensorList* steps = nullptr, const Tensor* step_tensor = nullptr,
    const Tensor* lr_tensor = nullptr, const Tensor* inv_scale = nullptr,
    TensorList* unscaled_to = nullptr, const Tensor* skip = nullptr, bool _decay_only_sum = false,
    const Tensor* _grad_norm = nullptr, double _max_grad_norm = 0.0, bool _follows_copy = false,
    bool _stochastic = false, const Tensor* _salts = nullptr, bool _is_checked = false) {
  Call call(context, _is_checked);
  const Lists lists = call.with_modes(optimizer_lists(p, g, copy_to, unscaled_to, {}, {"v", &v}),
                                      _follows_copy, _stochastic, _salts);
  const Adagrad rule{{},
                     call.descent(lr, lr_tensor, inv_scale, grad_multiplier, weight_decay,
                                  decoupled, call.clip(_grad_norm, _max_grad_norm)),
                     eps,
                     lr_decay,
                     _decay_only_sum};
  call.require(check_not_negative(context, "eps", eps) &&
               check_not_negative(context, "lr_decay", lr_decay));
  call.skip_if(skip);
  call.count_steps(lists, lr_decay != 0, step, step_tensor, steps);
  call.optimize(k_adagrad, &rule, lists);
}

/// One LAMB step, in place, with adam's m' and v'. The trust ratio is 1 if either norm is 0.
///
///   u = m' / (sqrt(v') + eps) + weight_decay * p;  p -= lr * (|p| / |u|) * u
///
/// Gradients shrink by max_grad_norm / grad_norm if the latter is larger. Each tensor's rate is
/// scaled by its trust ratio if weight_decay is not 0 or always_adapt is set. The ratio is kept
/// within min_ratio and max_ratio, and is also written to ratios.
/// found_inf is set to 1 if a norm is not finite. adam explains the other arguments.
extern "C" OPKILN_COLD void lamb(
    const Context& context, TensorList& p, const TensorList& g, TensorList& m, TensorList& v,
    long step = 0, double lr = 1e-3, double beta1 = 0.9, double beta2 = 0.999, double eps = 1e-6,
    double weight_decay = 0.01, bool adamw = true, double grad_multiplier = 1.0,
    TensorList* copy_to = nullptr, bool bias_correction = true, bool grad_averaging = true,
    const Tensor* grad_norm = nullptr, double max_grad_norm = 1.0, bool always_adapt = false,
    double min_ratio = 0.0, double max_ratio = 1e300, Tensor* ratios = nullptr,
    TensorList* steps = nullptr, const Tensor* step_tensor = nullptr,
    const Tensor* lr_tensor = nullptr, const Tensor* inv_scale = nullptr,
    TensorList* unscaled_to = nullptr, const Tensor* skip = nullptr, Tensor* found_inf = nullptr,
    TensorList* _update_to = nullptr, bool _eps_inside_sqrt = false, Tensor* _squares_to = nullptr,
    const Tensor* _squares = nullptr, bool _follows_copy = false, bool _stochastic = false,
    const Tensor* _salts = nullptr, bool _is_checked = false) {
  // For shards, a call with _squares_to only measures. The next gets the sums over all shards.
  Call call(context, _is_checked);
  const Lists lists = call.with_modes(
      optimizer_lists(p, g, copy_to, unscaled_to, {"m", &m}, {"v", &v}, {"_update_to", _update_to}),
      _follows_copy, _stochastic, _salts);
  LambNorms rule{{{},
                  call.descent(lr, lr_tensor, inv_scale, grad_multiplier, weight_decay, adamw),
                  call.moments(beta1, beta2, eps, bias_correction),
                  grad_averaging,
                  _eps_inside_sqrt,
                  call.scalar("grad_norm", grad_norm, 0),
                  max_grad_norm,
                  {},
                  {nullptr, min_ratio, max_ratio}}};
  const Numbers ratios_out = call.numbers("ratios", ratios, p.size);
  Totals* const squares_out = call.totals("_squares_to", _squares_to, p.size);
  const Totals* squares = call.totals("_squares", _squares, p.size);
  call.skip_if(skip);
  call.report_to(found_inf);
  call.count_steps(lists, bias_correction, step, step_tensor, steps);
  call.check(k_lamb, lists);
  const bool adapts = always_adapt || weight_decay != 0;
  if (_squares == nullptr && (adapts || found_inf != nullptr || _squares_to != nullptr)) {
    squares = call.run(k_lamb_norms, &rule, lists);
  }
  if (_squares_to != nullptr) {
    call.run(OPKILN_JOB(CopyTotals, squares, squares_out), p.size);
    return;
  }
  rule.trust.squares = adapts ? squares : nullptr;
  call.run(k_lamb, static_cast<const Lamb*>(&rule), lists);
  call.run(OPKILN_JOB(WriteRatios, call.skip(), rule.trust, ratios_out),
           ratios_out.exist() ? p.size : 0);
  call.advance_steps();
}

/// Writes the L2 norm of all of x * inv_scale to total, and that of every tensor to each.
/// Sets found_inf to 1 if a norm is not finite. The result does not vary from run to run.
extern "C" OPKILN_COLD void l2norm(const Context& context, const TensorList& x, Tensor& total,
                                   Tensor* each = nullptr, const Tensor* inv_scale = nullptr,
                                   Tensor* found_inf = nullptr, bool _is_checked = false) {
  Call call(context, _is_checked);
  const Lists lists{{{"x", &x}}};
  const Squares rule{{call.scalar("inv_scale", inv_scale, 1)}};
  const Numbers total_out = call.numbers("total", &total);
  const Numbers each_out = call.numbers("each", each, x.size);
  call.report_to(found_inf);
  call.check(k_squares, lists);
  const Totals* squares = call.run(k_squares, &rule, lists);
  call.run(OPKILN_JOB(WriteNorms, squares, x.size, each_out, total_out), x.size + 1);
}

/// out = factor * x, where out may be x. Sets found_inf to 1 if some of x is not finite.
extern "C" OPKILN_COLD void scale(const Context& context, const TensorList& x, TensorList& out,
                                  double factor, Tensor* found_inf = nullptr) {
  Call call(context);
  // Adding -0 changes nothing, not even a zero's sign.
  const Axpby rule{factor, -0.0, true, false};
  call.report_to(found_inf);
  call.optimize(k_axpby, &rule, {{{"x", &x}, {}, {}, {}, {"out", &out}}});
}

/// out = a * x + b * y, where out may be x or y. Sets found_inf to 1 if a checked input is not
/// finite.
extern "C" OPKILN_COLD void axpby(const Context& context, const TensorList& x, const TensorList& y,
                                  TensorList& out, double a, double b, Tensor* found_inf = nullptr,
                                  bool check_x = true, bool check_y = true) {
  Call call(context);
  const Axpby rule{a, b, check_x, check_y};
  call.report_to(found_inf);
  call.optimize(k_axpby, &rule, {{{"x", &x}, {"y", &y}, {}, {}, {"out", &out}}});
}

/// Undoes the AdamW step with these arguments. A parameter that would not be finite becomes 0.
extern "C" OPKILN_COLD void _adam_rollback(const Context& context, TensorList& p,
                                           const TensorList& g, TensorList& m, TensorList& v,
                                           long step, double lr, double beta1, double beta2,
                                           double eps, double weight_decay) {
  Call call(context);
  const Lists lists = optimizer_lists(p, g, nullptr, nullptr, {"m", &m}, {"v", &v});
  const AdamRollback rule{{},
                          {{},
                           call.descent(lr, nullptr, nullptr, 1, weight_decay, true),
                           call.moments(beta1, beta2, eps, true),
                           false}};
  call.count_steps(lists, true, step);
  call.optimize(k_adam_rollback, &rule, lists);
}

/// One NovoGrad step. norms holds each tensor's running L2 norm, or with use_largest its running
/// largest magnitude. Unless decoupled, weight decay goes into the moment. For shards, the first
/// column of measured has each whole gradient's sum of squares, or its largest magnitude.
extern "C" OPKILN_COLD void _novograd(const Context& context, TensorList& p, const TensorList& g,
                                      TensorList& m, Tensor& norms, long step, double lr,
                                      double beta1, double beta2, double eps, double weight_decay,
                                      bool bias_correction, bool grad_averaging, bool decoupled,
                                      bool use_largest, Tensor* found_inf = nullptr,
                                      const Tensor* measured = nullptr) {
  Call call(context);
  const Lists lists = optimizer_lists(p, g, nullptr, nullptr, {"m", &m});
  const Novograd rule{{},
                      call.descent(lr, nullptr, nullptr, 1, weight_decay, decoupled),
                      call.moments(beta1, beta2, eps, bias_correction),
                      grad_averaging,
                      call.numbers("norms", &norms, p.size)};
  call.report_to(found_inf);
  call.count_steps(lists, bias_correction, step);
  call.check(k_novograd, lists);
  const Squares squares{{known(1)}};
  const Largest largest{{known(1)}};
  const Lists gradients{{{"g", &g}}};
  const Totals* measures = call.totals("measured", measured, p.size);
  if (measured == nullptr) {
    measures = use_largest ? call.run(k_largest, &largest, gradients)
                           : call.run(k_squares, &squares, gradients);
  }
  call.run(OPKILN_JOB(BlendNorms, measures, rule.norms, beta2, use_largest), p.size);
  call.run(k_novograd, &rule, lists);
}

/// LAMB's first half: advances m and v and writes the update. decays has one for each tensor.
/// p keeps its values.
extern "C" OPKILN_COLD void _lamb_stage1(const Context& context, TensorList& p, const TensorList& g,
                                         TensorList& m, TensorList& v, TensorList& update,
                                         const Tensor& decays, long step, double beta1,
                                         double beta2, double eps, const Tensor& grad_norm,
                                         double max_grad_norm) {
  Call call(context);
  const Lists lists =
      optimizer_lists(p, g, nullptr, nullptr, {"m", &m}, {"v", &v}, {"update", &update});
  const Lamb rule{{},
                  call.descent(0, nullptr, nullptr, 1, 0, true),
                  call.moments(beta1, beta2, eps, true),
                  true,
                  false,
                  call.scalar("grad_norm", &grad_norm, 0),
                  max_grad_norm,
                  call.numbers("decays", &decays, p.size),
                  {}};
  call.count_steps(lists, true, step);
  call.optimize(k_lamb, &rule, lists);
}

/// LAMB's second half: p -= lr * update, scaled by the ratio of the norms if adapts.
extern "C" OPKILN_COLD void _lamb_stage2(const Context& context, TensorList& p,
                                         const TensorList& update, const Tensor& p_norms,
                                         const Tensor& update_norms, double lr, bool adapts) {
  Call call(context);
  const TrustedUpdate rule{{},
                           lr,
                           adapts,
                           call.numbers("p_norms", &p_norms, p.size),
                           call.numbers("update_norms", &update_norms, p.size)};
  call.optimize(k_trusted_update, &rule, {{{"p", &p}, {"update", &update}}});
}

/// Shrinks a loss scale after `hysteresis` overflows, or grows it after growth_interval steps
/// without one.
extern "C" OPKILN_COLD void _update_scale_hysteresis(const Context& context, Tensor& scale,
                                                     Tensor& growth_tracker,
                                                     Tensor& hysteresis_tracker,
                                                     const Tensor& found_inf, double growth_factor,
                                                     double backoff_factor, long growth_interval,
                                                     long hysteresis) {
  Call call(context);
  call.run(OPKILN_JOB(UpdateLossScale, call.numbers("scale", &scale),
                      call.numbers("growth_tracker", &growth_tracker),
                      call.numbers("hysteresis_tracker", &hysteresis_tracker),
                      call.scalar("found_inf", &found_inf, 0), growth_factor, backoff_factor,
                      static_cast<double>(growth_interval), static_cast<double>(hysteresis)),
           1);
}
