// Adam for the CPU alone. It is the smallest op that can do the job, so that it builds in a blink.
#include <opkiln/op.h>

#include "cpu_adam_loops.h"
#include "cpu_chunks.h"
#include "overlap.h"

using opkiln::Context;
using opkiln::TensorList;

/// One Adam or AdamW step, in place, on a tensor or on lists of tensors.
///
/// p, g, m and v are the parameter, its gradient and the two moments, each float32, float16 or
/// bfloat16. step counts from 1. The gradient is multiplied by grad_multiplier and is not written.
/// copy_to receives the new p in its own dtype. The formula is that of fused_optim's adam.
extern "C" void step(const Context& context, TensorList& p, const TensorList& g, TensorList& m,
                     TensorList& v, long step, double lr = 1e-3, double beta1 = 0.9,
                     double beta2 = 0.999, double eps = 1e-8, double weight_decay = 0.0,
                     bool adamw = true, double grad_multiplier = 1.0, TensorList* copy_to = nullptr,
                     bool bias_correction = true) {
  using namespace opkiln;
  const Adam rule{{},
                  {known(lr), known(1), grad_multiplier, weight_decay, adamw, {known(0), 0}},
                  {beta1, beta2, eps, bias_correction},
                  false};
  const Lists lists{{{"p", &p}, {"g", &g}, {"copy_to", copy_to, true}, {}, {"m", &m}, {"v", &v}}};
  if (!check(context, lists, {{Device::k_cpu, 0}, false, Adam::k_reads, Adam::k_writes}) ||
      !check(context, rule.descent) || !check(context, rule.moments) ||
      (bias_correction && !check_step(context, step))) {
    return;
  }
  const Chunks chunks(context, lists);
  if (chunks.is_valid()) {
    chunks.for_each(Overlap::exists(lists, Adam::k_writes),
                    [&](i64 /*chunk*/, i64 index, i64 begin) {
                      Item item = lists.item(index, static_cast<double>(step));
                      run_chunk(adam_loop < k_p | k_g | k_copy | k_m | k_v >, &rule, Adam::k_writes,
                                Reduction::none, item, begin);
                    });
  }
}
