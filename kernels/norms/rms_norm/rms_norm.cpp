#include "norm.h"

using opkiln::Context;
using opkiln::Tensor;

/// Writes y = x * rstd * weight + bias, where rstd = 1 / sqrt(mean(x * x) + eps).
///
/// A row is the last `dims` dimensions of x, and that is the shape of weight. The output rstd,
/// which backward needs, has one float32 or float64 element for each row. The other tensors may
/// each be float16, bfloat16, float32 or float64. All are contiguous.
/// No output may overlap another argument, and a row has at most 2^30 elements.
///
/// With `sum`, that gets x + residual and is normalised in place of x. weight_offset is added to
/// each weight. With `samples`, the rows are that many equal runs, and weight and bias have a first
/// dimension with one row for each.
extern "C" void forward(const Context& context, const Tensor& x, Tensor& y,
                        const Tensor* weight = nullptr, Tensor* rstd = nullptr, double eps = 1e-5,
                        int dims = 1, const Tensor* residual = nullptr, Tensor* sum = nullptr,
                        double weight_offset = 0, int samples = 0, const Tensor* bias = nullptr) {
  opkiln::norm::forward<false>(context, x, y, weight, bias, nullptr, rstd, eps, dims,
                               {residual, sum, weight_offset, samples});
}

/// Writes the gradients dx, dweight and dbias for the output's gradient dy.
///
/// `saved` is forward's x. With from_output it is forward's y instead. That divides by the weight,
/// so a zero weight is refused. To look for one it waits for the GPU, which a CUDA graph cannot.
/// opkiln.torch.rms_norm has neither limit. dweight and dbias are overwritten.
///
/// If forward had a `sum`, that is `saved`, and dsum is its gradient. dresidual gets the same
/// values as dx, in a dtype of its own.
extern "C" void backward(const Context& context, const Tensor& dy, const Tensor& saved,
                         const Tensor& rstd, Tensor& dx, const Tensor* weight = nullptr,
                         Tensor* dweight = nullptr, int dims = 1, bool from_output = false,
                         const Tensor* dsum = nullptr, Tensor* dresidual = nullptr,
                         double weight_offset = 0, int samples = 0, Tensor* dbias = nullptr,
                         bool _is_checked = false, const Tensor* _input = nullptr) {
  opkiln::norm::backward<false>(context, dy, saved, nullptr, rstd, dx, weight, nullptr, dweight,
                                dbias, dims, from_output, _is_checked, _input,
                                {dsum, dresidual, weight_offset, samples});
}

extern "C" bool _ask_if_invertible(const Context& context, const Tensor& x, const Tensor* weight,
                                   const Tensor* bias, int dims, bool is_output_float16,
                                   Tensor* answers = nullptr, long ticket = 0) {
  return opkiln::norm::ask_if_invertible(context, x, weight, bias, dims, is_output_float16, answers,
                                         ticket);
}
