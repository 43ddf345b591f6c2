#include "cpu.h"
#include "gpu.h"
#include "visibility.h"

using opkiln::Context;
using opkiln::Failure;
using opkiln::Tensor;
using opkiln::rowwise::Arguments;
using opkiln::rowwise::Extent;
namespace softmax = opkiln::softmax;

namespace {

// Says whether there is work to do.
bool finish_checks(Arguments& arguments, double scale, bool has_one_dtype) {
  if (!has_one_dtype) {
    arguments.refuse(Failure::type, "all tensors but the mask must have one dtype");
  }
  if (!(__builtin_fabs(scale) < 1e30)) {
    arguments.refuse(Failure::value, "scale must be a number below 1e30 in size, not %g", scale);
  }
  return arguments.valid() && arguments.rows() > 0 && arguments.width() > 0;
}

}  // namespace

/// Writes y = softmax(scale * x) over the last dimension.
///
/// `mask` is bool or uint8 and broadcasts to x; its last dimension is whole and contiguous. Where
/// it is not zero, y is 0. With `causal`, the last row of each matrix sees all columns, and each
/// row before it one fewer. A row that sees nothing but -inf gives zeros. x and y are contiguous,
/// and both float16, bfloat16, float32 or float64.
extern "C" void forward(const Context& context, const Tensor& x, Tensor& y, double scale = 1,
                        const Tensor* mask = nullptr, bool causal = false) {
  constexpr double k_log2_e = 1.4426950408889634;
  // A steepness that rounds to zero would make NaN of -inf.
  const bool is_flat = __builtin_fabs(scale) < 1e-37;
  Arguments arguments(context, "x", x, 1);
  const softmax::Forward call = {
      arguments.input("x", &x, Extent::element),
      arguments.output("y", &y, Extent::element),
      arguments.rows(),
      arguments.width(),
      is_flat ? 0 : (scale < 0 ? -1.0F : 1.0F),
      is_flat ? 1 : __builtin_fabs(scale) * k_log2_e,
      softmax::check_visibility(arguments, x, mask, causal),
  };
  if (!finish_checks(arguments, scale, x.dtype == y.dtype)) {
    return;
  }
  if (x.device.is_cuda()) {
    softmax::gpu::forward(context, call);
  } else if (arguments.any_float64()) {
    softmax::cpu::forward<double>(context, call);
  } else {
    softmax::cpu::forward<float>(context, call);
  }
}

/// Writes dx = scale * y * (dy - sum(dy * y)), where y is what forward wrote.
extern "C" void backward(const Context& context, const Tensor& dy, const Tensor& y, Tensor& dx,
                         double scale = 1) {
  Arguments arguments(context, "dy", dy, 1);
  const softmax::Backward call = {
      arguments.input("dy", &dy, Extent::element),
      arguments.input("y", &y, Extent::element),
      arguments.output("dx", &dx, Extent::element),
      arguments.rows(),
      arguments.width(),
      scale,
  };
  if (!finish_checks(arguments, scale, dy.dtype == y.dtype && dy.dtype == dx.dtype)) {
    return;
  }
  if (dy.device.is_cuda()) {
    softmax::gpu::backward(context, call);
  } else if (arguments.any_float64()) {
    softmax::cpu::backward<double>(context, call);
  } else {
    softmax::cpu::backward<float>(context, call);
  }
}
