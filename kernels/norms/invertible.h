// Whether a backward pass can recover the normalised row as (y - bias) / weight. That fails where
// the weight is zero, or small beside the bias.
#pragma once

#include "rowwise/array.h"

namespace opkiln {
namespace norm {

using namespace rowwise;

// How many times the output's rounding error may grow in the division.
constexpr double k_max_error_growth = 8;

// The GPU writes 2 * ticket to `answer`, and adds 1 if the weight and bias can be undone.
struct Question {
  Array weight, bias;
  i32 width;
  double least_weight;
  i64* answer;
  i64 ticket;
};

// Lets a kernel run only after one answer to a Question. Without `answer`, it always runs.
struct Gate {
  const i64* answer;
  bool opens_if_invertible;
};

#if !defined(__CUDACC__) && !defined(__CUDA__)
// Underflow in the output costs as much precision as a bias of the smallest normal number. The
// reciprocal of less than 1e-29 might overflow.
inline double least_weight(bool is_output_float16) {
  return is_output_float16 ? 0x1p-14 / k_max_error_growth : 1e-29;
}
#endif

}  // namespace norm
}  // namespace opkiln
