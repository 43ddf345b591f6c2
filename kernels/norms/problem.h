// A checked call, as the CPU code and the kernels see it. "Centered" means LayerNorm; RMSNorm is
// the same with a mean of zero and no bias.
#pragma once

#include <opkiln/op.h>

namespace opkiln {
namespace norm {

enum class Type : i32 { float16, bfloat16, float32, float64 };

// A contiguous tensor. Its data is null if the caller left it out.
struct Array {
  void* data;
  Type type;
};

struct Forward {
  Array x, y, mean, rstd, weight, bias;
  i64 rows;
  i32 width;
  double eps;
};

struct Backward {
  Array dy, saved, mean, rstd, weight, bias, dx, dweight, dbias;
  i64 rows;
  i32 width;
  bool from_output;  // `saved` is the forward pass's y, not its x.
};

// The output says nothing about a column with a smaller weight, whose reciprocal might overflow.
constexpr float k_min_invertible_weight = 1e-30F;

// The streaming kernels' elements per thread and step, and their largest blocks.
constexpr int k_chunk = 8;
constexpr int k_streaming_threads = 512;
constexpr int k_column_threads = 256;

// How many partial sums a thread loads at once when it adds them up.
constexpr int k_parts_in_flight = 18;

}  // namespace norm
}  // namespace opkiln
