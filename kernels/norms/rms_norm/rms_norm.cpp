#include "norm.h"

using opkiln::Context;
using opkiln::Tensor;

/// Writes y = x * rstd * weight, where rstd = 1 / sqrt(mean(x * x) + eps).
///
/// A row is the last `dims` dimensions of x, and that is the shape of weight. The output rstd,
/// which backward needs, has one float32 or float64 element for each row. The other tensors may
/// each be float16, bfloat16, float32 or float64. All are contiguous.
extern "C" void forward(const Context& context, const Tensor& x, Tensor& y,
                        const Tensor* weight = nullptr, Tensor* rstd = nullptr, double eps = 1e-5,
                        int dims = 1) {
  opkiln::norm::forward<false>(context, x, y, weight, nullptr, nullptr, rstd, eps, dims);
}

/// Writes the gradients dx and dweight for the output's gradient dy.
///
/// `saved` is forward's x. With from_output it is forward's y instead. That loses the columns whose
/// weight is zero or makes y underflow; opkiln.torch.rms_norm keeps x for such weights.
extern "C" void backward(const Context& context, const Tensor& dy, const Tensor& saved,
                         const Tensor& rstd, Tensor& dx, const Tensor* weight = nullptr,
                         Tensor* dweight = nullptr, int dims = 1, bool from_output = false) {
  opkiln::norm::backward<false>(context, dy, saved, nullptr, rstd, dx, weight, nullptr, dweight,
                                nullptr, dims, from_output);
}
