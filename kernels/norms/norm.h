// The forward and backward calls that layer_norm and rms_norm expose.
#pragma once

#include <opkiln/read.h>

#include "cpu.h"
#include "gpu.h"

namespace opkiln::norm {

// What a call may have beyond the norm itself. The two tensors are the residual and the sum, or in
// the backward pass the gradients of the sum and of the residual.
struct Surroundings {
  const Tensor* input;
  Tensor* output;
  double weight_offset;
  i32 samples;

  bool has_any() const {
    return input != nullptr || output != nullptr || weight_offset != 0 || samples != 0;
  }

  Affinity affinity(Arguments& arguments, bool centered, const Tensor* weight) const {
    arguments.split_into(samples);
    if (weight_offset != 0 && weight == nullptr) {
      arguments.refuse(Failure::value, "weight_offset is added to a weight, and there is none");
    }
    const i32 count = samples > 0 ? samples : 1;
    return {arguments.rows() / count, count, static_cast<float>(weight_offset), centered};
  }
};

template <bool Centered>
void forward(const Context& context, const Tensor& x, Tensor& y, const Tensor* weight,
             const Tensor* bias, Tensor* mean, Tensor* rstd, double eps, i32 dims,
             const Surroundings& more) {
  Arguments arguments(context, "x", x, dims);
  const Affinity affinity = more.affinity(arguments, Centered, weight);
  const Forward call = {
      arguments.input("x", &x, Extent::element),
      arguments.output("y", &y, Extent::element),
      arguments.output("mean", mean, Extent::row),
      arguments.output("rstd", rstd, Extent::row),
      arguments.input("weight", weight, Extent::column),
      arguments.input("bias", bias, Extent::column),
      arguments.rows(),
      arguments.width(),
      eps,
      arguments.input("residual", more.input, Extent::element),
      arguments.output("sum", more.output, Extent::element),
      affinity,
  };
  if (more.input != nullptr && more.output == nullptr) {
    arguments.refuse(Failure::value, "a residual needs the output sum");
  }
  if (!(eps >= 0)) {
    arguments.refuse(Failure::value, "eps must be zero or more, not %g", eps);
  }
  if (!arguments.valid() || call.rows == 0 || call.width == 0) {
    return;
  }
  if (x.device.is_cuda()) {
    const bool is_fused = more.has_any() || (!Centered && bias != nullptr);
    gpu::Launcher(context, arguments.any_float64(), is_fused).forward(call);
  } else if (arguments.any_float64()) {
    cpu::forward<Centered, double>(context, call);
  } else {
    cpu::forward<Centered, float>(context, call);
  }
}

// Where a weight is zero, y says nothing about x. A GPU's reciprocal takes a subnormal for zero
// too.
inline bool check_invertible(const Context& context, const Array& weight, i64 width) {
  constexpr u16 k_exponent_bits[] = {0x7fff, 0x7f80, 0x7f80, 0x7ff0};  // A half is widened first.
  constexpr i64 k_words = 16384;
  u16 words[k_words];
  const i64 each = size_of(weight.type) / 2;
  for (i64 first = 0; weight.data != nullptr && first < width; first += k_words / each) {
    const i64 count = smaller(width - first, k_words / each);
    if (!copy_to_host(context, words, rowwise::cpu::element(weight, first), 2 * each * count,
                      "from_output has to look for zero weights, which a CUDA graph cannot wait "
                      "for; pass forward's x as saved, without from_output")) {
      return false;
    }
    for (i64 i = 0; i < count; ++i) {
      if ((words[(i + 1) * each - 1] & k_exponent_bits[static_cast<int>(weight.type)]) == 0) {
        context.fail(Failure::value,
                     "weight %ld is zero, so the output does not determine the gradients; pass "
                     "forward's x as saved, without from_output",
                     first + i);
        return false;
      }
    }
  }
  return true;
}

inline bool answer_on_cpu(const Question& question) {
  constexpr i64 k_run = 256;
  double weight[k_run];
  double bias[k_run];
  const bool has_weight = question.weight.data != nullptr;
  const bool has_bias = question.bias.data != nullptr;
  bool is_invertible = true;
  for (i64 first = 0; first < question.width; first += k_run) {
    const i64 count = smaller(question.width - first, k_run);
    if (has_weight) {
      rowwise::cpu::read(question.weight, first, count, weight);
    }
    if (has_bias) {
      rowwise::cpu::read(question.bias, first, count, bias);
    }
    for (i64 i = 0; i < count; ++i) {
      const double needed =
          (has_bias ? __builtin_fabs(bias[i]) / k_max_error_growth : 0) + question.least_weight;
      is_invertible &= (has_weight ? __builtin_fabs(weight[i]) : 1) >= needed;
    }
  }
  return is_invertible;
}

// Gives the answer for CPU tensors. A GPU later writes it to answers[ticket % their number], which
// must be in pinned memory.
inline bool ask_if_invertible(const Context& context, const Tensor& x, const Tensor* weight,
                              const Tensor* bias, i32 dims, bool is_output_float16, Tensor* answers,
                              i64 ticket) {
  Arguments arguments(context, "x", x, dims);
  Question question = {arguments.input("weight", weight, Extent::column),
                       arguments.input("bias", bias, Extent::column),
                       arguments.width(),
                       least_weight(is_output_float16),
                       nullptr,
                       ticket};
  if (!arguments.valid() || !x.device.is_cuda()) {
    return arguments.valid() && answer_on_cpu(question);
  }
  if (answers == nullptr || answers->dtype != k_int64 || answers->numel() == 0 || ticket < 0) {
    arguments.refuse(Failure::value, "a GPU needs a ticket, and int64 answers to write to");
    return false;
  }
  question.answer = static_cast<i64*>(answers->data) + ticket % answers->numel();
  gpu::Launcher(context, false, false).ask(question);
  return false;
}

// With `is_checked`, the caller vouches that no weight is zero, or gives a GPU the `input` too.
template <bool Centered>
void backward(const Context& context, const Tensor& dy, const Tensor& saved, const Tensor* mean,
              const Tensor& rstd, Tensor& dx, const Tensor* weight, const Tensor* bias,
              Tensor* dweight, Tensor* dbias, i32 dims, bool from_output, bool is_checked,
              const Tensor* input, const Surroundings& more) {
  Arguments arguments(context, "dy", dy, dims);
  const Affinity affinity = more.affinity(arguments, Centered, weight);
  const Backward call = {
      arguments.input("dy", &dy, Extent::element),
      arguments.input("saved", &saved, Extent::element),
      arguments.input("mean", mean, Extent::row),
      arguments.input("rstd", &rstd, Extent::row),
      arguments.input("weight", weight, Extent::column),
      arguments.input("bias", bias, Extent::column),
      arguments.output("dx", &dx, Extent::element),
      arguments.output("dweight", dweight, Extent::column),
      arguments.output("dbias", dbias, Extent::column),
      arguments.rows(),
      arguments.width(),
      from_output,
      arguments.input("dsum", more.input, Extent::element),
      arguments.output("dresidual", more.output, Extent::element),
      affinity,
      {},
  };
  const Array kept = arguments.input("_input", input, Extent::element);
  if (input != nullptr && !(from_output && dy.device.is_cuda() && (!Centered || mean != nullptr))) {
    arguments.refuse(Failure::value, "_input is for from_output on a GPU, and needs any mean");
  }
  const bool is_fused = more.has_any() || (!Centered && dbias != nullptr);
  if (from_output && is_fused) {
    arguments.refuse(Failure::value, "from_output takes none of the arguments that follow it");
  }
  if (Centered && !from_output && mean == nullptr) {
    arguments.refuse(Failure::value, "mean is needed unless from_output is set");
  }
  if (!arguments.valid() || call.width == 0) {
    return;
  }
  if (from_output && !is_checked && !check_invertible(context, call.weight, call.width)) {
    return;
  }
  if (input != nullptr && call.rows > 0) {
    const double least = least_weight(saved.dtype == k_float16);
    gpu::Launcher(context, arguments.any_float64(), is_fused)
        .backward_from_either(call, kept, {call.weight, call.bias, call.width, least, nullptr, 0});
  } else if (dy.device.is_cuda()) {
    gpu::Launcher(context, arguments.any_float64(), is_fused).backward(call);
  } else if (arguments.any_float64()) {
    cpu::BackwardPass<Centered, double>(context, call).run();
  } else {
    cpu::BackwardPass<Centered, float>(context, call).run();
  }
}

}  // namespace opkiln::norm
