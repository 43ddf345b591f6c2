// One call of a fused_optim function: first its checks, then its passes and jobs.
#pragma once

#include "cpu_adam_loops.h"
#include "jobs.h"
#include "overlap.h"
#include "passes.h"

// Macros, because a kernel is launched by its name.
#define OPKILN_KERNEL(Rule)                                   \
  kernel_of<Rule>("opkiln::update<opkiln::" #Rule ",float>",  \
                  "opkiln::update<opkiln::" #Rule ",double>", \
                  "opkiln::prepare<opkiln::" #Rule ">")
#define OPKILN_JOB(Job, ...) \
  "opkiln::each<opkiln::" #Job ">", Job { __VA_ARGS__ }

namespace opkiln {

constexpr u64 k_max_parameter_bytes = 4096;
static_assert(sizeof(Batch) <= k_max_parameter_bytes && sizeof(Ranges) <= k_max_parameter_bytes);

template <class Rule>
inline constexpr Loop k_float_loop = vector_loop<Rule>;
template <>
inline constexpr Loop k_float_loop<Adam> = adam_loop<~0U>;

template <class Rule>
constexpr Kernel kernel_of(const char* float_name, const char* double_name,
                           const char* prepare_name) {
  static_assert(sizeof(Rule) + sizeof(StepNumbers) <= k_max_parameter_bytes);
  return {{float_name, double_name},
          prepare_name,
          {k_float_loop<Rule>, double_loop<Rule>},
          sizeof(Rule),
          sizeof(Coefficients<Rule>),
          Rule::k_reads,
          Rule::k_writes,
          Rule::k_reduction};
}

// After the first failure, which the context records, nothing more is read or written.
class Call {
 public:
  // With `is_checked`, the caller vouches that lists of these layouts have passed before, and that
  // their memory is still apart.
  explicit Call(const Context& context, bool is_checked = false)
      : m_context(context), m_is_checked(is_checked) {}

  void require(bool passed) { m_is_sound = m_is_sound && passed; }

  OPKILN_COLD void check(const Kernel& kernel, const Lists& lists) {
    if (m_is_sound && !m_is_checked) {
      const Demands demands{m_context.device, true, kernel.reads, kernel.writes};
      require(opkiln::check(m_context, lists, demands));
      m_in_order = goes_ahead() && Overlap::exists(lists, kernel.writes);
    }
  }

  // An optional one-element input, on the call's device or on the CPU.
  OPKILN_COLD Scalar scalar(const char* name, const Tensor* tensor, double otherwise) {
    return tensor != nullptr && accepts(name, *tensor, 1, true) ? scalar_of(*tensor)
                                                                : known(otherwise);
  }

  // An optional tensor of `count` numbers on the call's device.
  OPKILN_COLD Numbers numbers(const char* name, const Tensor* tensor, i64 count = 1) {
    return tensor != nullptr && accepts(name, *tensor, count, false) ? numbers_of(*tensor)
                                                                     : Numbers{};
  }

  // An optional float64 tensor with two numbers for each of `count` tensors.
  OPKILN_COLD Totals* totals(const char* name, const Tensor* tensor, i64 count) {
    if (tensor != nullptr && tensor->dtype != k_float64) {
      refuse(Failure::type, name, "must have the dtype float64");
    }
    return static_cast<Totals*>(numbers(name, tensor, 2 * count).data);
  }

  // Sets the modes of an optimizer. `salts` is optional, and the host reads it.
  OPKILN_COLD Lists with_modes(Lists lists, bool follows_copy, bool stochastic,
                               const Tensor* salts) {
    lists.modes = (follows_copy ? k_follows : 0) | (stochastic ? k_dithers : 0);
    if (salts != nullptr && (salts->dtype != k_int64 || salts->device.is_cuda())) {
      refuse(Failure::type, "_salts", "must be an int64 tensor on the CPU");
    } else if (salts != nullptr && accepts("_salts", *salts, lists.size(), true)) {
      lists.salts = static_cast<const i64*>(salts->data);
    }
    return lists;
  }

  OPKILN_COLD Clip clip(const Tensor* norm, double limit) {
    if (norm != nullptr && !(limit > 0)) {
      refuse(Failure::value, "max_grad_norm", "must be positive");
    }
    return {scalar("_grad_norm", norm, 0), norm != nullptr ? limit : 0};
  }

  OPKILN_COLD Descent descent(double lr, const Tensor* lr_tensor, const Tensor* inv_scale,
                              double grad_multiplier, double weight_decay, bool decoupled,
                              Clip clip = {known(0), 0}) {
    const Descent descent{scalar("lr_tensor", lr_tensor, lr),
                          scalar("inv_scale", inv_scale, 1),
                          grad_multiplier,
                          weight_decay,
                          decoupled,
                          clip};
    require(opkiln::check(m_context, descent));
    return descent;
  }

  OPKILN_COLD Moments moments(double beta1, double beta2, double eps, bool bias_correction) {
    const Moments moments{beta1, beta2, eps, bias_correction};
    require(opkiln::check(m_context, moments));
    return moments;
  }

  OPKILN_COLD void skip_if(const Tensor* skip) { m_flags.skip = scalar("skip", skip, 0); }
  OPKILN_COLD void report_to(Tensor* flag) { m_flags.found_inf = numbers("found_inf", flag); }
  Scalar skip() const { return m_flags.skip; }

  // Comes after skip_if. `is_used` says whether the rule's result depends on the step's number.
  OPKILN_COLD void count_steps(const Lists& lists, bool is_used, i64 step,
                               const Tensor* step_tensor = nullptr, TensorList* steps = nullptr) {
    m_steps = {scalar("step_tensor", step_tensor, static_cast<double>(step)), steps};
    if (steps == nullptr) {
      require(!is_used || step_tensor != nullptr || check_step(m_context, step));
      return;
    }
    require(check_length(m_context, lists, "steps", *steps));
    if (m_is_checked) {
      return;
    }
    // The host cannot know whether to advance its counters if only the GPU knows whether to skip.
    const bool on_host =
        steps->size > 0 && !(*steps)[0].device.is_cuda() && m_flags.skip.format == Format::none;
    for (const Tensor& counter : *steps) {
      if (accepts("steps", counter, 1, on_host) && on_host && counter.device.is_cuda()) {
        refuse(Failure::value, "steps", "must all be on one device");
      }
    }
    if (m_is_sound && Overlap::exists({{{"steps", steps}}}, 1)) {
      refuse(Failure::value, "steps", "holds one counter twice; give each use a call of its own");
    }
  }

  // Returns the totals of a rule that sums: each tensor's, then that of all.
  OPKILN_COLD const Totals* run(const Kernel& kernel, const void* rule, const Lists& lists) {
    if (!goes_ahead()) {
      return nullptr;
    }
    Totals* totals = nullptr;
    if (kernel.sums()) {
      totals = static_cast<Totals*>(m_context.workspace((lists.size() + 1) * sizeof(Totals)));
      require(totals != nullptr);
    }
    if (m_is_sound) {
      const Pass pass{m_context, kernel, rule, lists, m_steps, m_flags, totals, m_in_order};
      require(m_context.device.is_cuda() ? pass.run_on_gpu() : pass.run_on_cpu());
    }
    return totals;
  }

  template <class Job>
  OPKILN_COLD void run(const char* kernel, const Job& job, i64 count) {
    run(kernel, job, count, m_context.device);
  }

  // Last, so that a call that fails has not counted.
  OPKILN_COLD void advance_steps() {
    const TensorList* steps = m_steps.finished;
    AdvanceSteps job;
    job.skip = m_flags.skip;
    for (i64 index = 0; goes_ahead() && steps != nullptr && index < steps->size;) {
      i64 count = 0;
      for (; count < AdvanceSteps::k_capacity && index < steps->size; ++count, ++index) {
        job.steps[count] = numbers_of((*steps)[index]);
      }
      run("opkiln::each<opkiln::AdvanceSteps>", job, count, (*steps)[0].device);
    }
  }

  // The whole of an optimizer that needs one pass.
  OPKILN_COLD void optimize(const Kernel& kernel, const void* rule, const Lists& lists) {
    check(kernel, lists);
    run(kernel, rule, lists);
    advance_steps();
  }

  OPKILN_COLD bool refuse(Failure failure, const char* name, const char* fault, i64 count = 0) {
    m_context.fail(failure, "'%s' %s%.0ld", name, fault, count);
    return m_is_sound = false;
  }

 private:
  // A call that the host knows to be skipped is only checked.
  bool goes_ahead() const {
    return m_is_sound && (m_flags.skip.format != Format::none || m_flags.skip.value == 0);
  }

  OPKILN_COLD bool accepts(const char* name, const Tensor& tensor, i64 count, bool allows_cpu) {
    const Format format = format_of(tensor.dtype);
    if (format == Format::none || bytes_of(format) == 2) {
      return refuse(Failure::type, name, "must have the dtype float32, float64, int32 or int64");
    }
    if (size_of(tensor) != count || !tensor.is_contiguous()) {
      return count == 0
                 ? refuse(Failure::value, name, "must be empty")
                 : refuse(Failure::value, name, "must be contiguous, with a length of ", count);
    }
    if (tensor.device != m_context.device && (!allows_cpu || tensor.device.is_cuda())) {
      return refuse(Failure::value, name, "must be on the same device as the call's other tensors");
    }
    return true;
  }

  template <class Job>
  OPKILN_COLD void run(const char* kernel, const Job& job, i64 count, Device device) {
    static_assert(sizeof(Job) + sizeof count <= k_max_parameter_bytes);
    if (!goes_ahead() || count == 0) {
      return;
    }
    if (device.is_cuda()) {
      const u32 blocks = (count + k_block_threads - 1) / k_block_threads;
      require(m_context.launch(kernel, {{blocks}, {k_block_threads}}, job, count));
    } else {
      for (i64 index = 0; index < count; ++index) {
        job(index);
      }
    }
  }

  const Context& m_context;
  bool m_is_checked;
  bool m_is_sound = true;
  bool m_in_order = false;
  Flags m_flags{known(0), {}};
  Steps m_steps;
};

}  // namespace opkiln
