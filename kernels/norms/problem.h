// A checked call, as the CPU code and the kernels see it. "Centered" means LayerNorm; RMSNorm is
// the same with a mean of zero.
#pragma once

#include "invertible.h"

namespace opkiln {
namespace norm {

// How the parameters apply. The rows are `samples` runs of equal length, and the parameters and
// their gradients have a row for each.
struct Affinity {
  i64 sample_rows;
  i32 samples;
  float weight_offset;  // Added to each weight.
  bool centered;
};

// With `sum`, that gets x + residual, and is what is normalised.
struct Forward {
  Array x, y, mean, rstd, weight, bias;
  i64 rows;
  i32 width;
  double eps;
  Array residual, sum;
  Affinity affinity;
};

// `dsum` is added to the input's gradient, which goes to `dresidual` as well as to dx.
struct Backward {
  Array dy, saved, mean, rstd, weight, bias, dx, dweight, dbias;
  i64 rows;
  i32 width;
  bool from_output;  // `saved` is the forward pass's y, not its x or sum.
  Array dsum, dresidual;
  Affinity affinity;
  Gate gate;
};

constexpr int k_column_threads = 256;

// How many partial sums a thread loads at once when it adds them up.
constexpr int k_parts_in_flight = 18;

#if !defined(__CUDACC__) && !defined(__CUDA__)
inline bool has_column_sums(const Backward& call) {
  return call.dweight.data != nullptr || call.dbias.data != nullptr;
}

// Of sums for each column: the weight's gradient, and the bias's.
inline i64 kinds_of(const Backward& call) {
  return call.affinity.centered || call.dbias.data != nullptr ? 2 : 1;
}
#endif

}  // namespace norm
}  // namespace opkiln
