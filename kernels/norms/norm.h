// The forward and backward calls that layer_norm and rms_norm expose.
#pragma once

#include "arguments.h"
#include "cpu.h"
#include "gpu.h"

namespace opkiln::norm {

template <bool Centered>
void forward(const Context& context, const Tensor& x, Tensor& y, const Tensor* weight,
             const Tensor* bias, Tensor* mean, Tensor* rstd, double eps, i32 dims) {
  Arguments arguments(context, "x", x, dims);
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
  };
  if (!(eps >= 0)) {
    arguments.refuse(Failure::value, "eps must be zero or more, not %g", eps);
  }
  if (!arguments.valid() || call.rows == 0 || call.width == 0) {
    return;
  }
  if (x.device.is_cuda()) {
    gpu::Launcher(context, Centered, arguments.any_float64()).forward(call);
  } else if (arguments.any_float64()) {
    cpu::forward<Centered, double>(context, call);
  } else {
    cpu::forward<Centered, float>(context, call);
  }
}

template <bool Centered>
void backward(const Context& context, const Tensor& dy, const Tensor& saved, const Tensor* mean,
              const Tensor& rstd, Tensor& dx, const Tensor* weight, const Tensor* bias,
              Tensor* dweight, Tensor* dbias, i32 dims, bool from_output) {
  Arguments arguments(context, "dy", dy, dims);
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
  };
  if (Centered && !from_output && mean == nullptr) {
    arguments.refuse(Failure::value, "mean is needed unless from_output is set");
  }
  if (!arguments.valid() || call.width == 0) {
    return;
  }
  if (dy.device.is_cuda()) {
    gpu::Launcher(context, Centered, arguments.any_float64()).backward(call);
  } else if (arguments.any_float64()) {
    cpu::BackwardPass<Centered, double>(context, call).run();
  } else {
    cpu::BackwardPass<Centered, float>(context, call).run();
  }
}

}  // namespace opkiln::norm
