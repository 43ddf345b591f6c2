// The toolkit for ops on rows. This file is what its host code and its kernels share.
#pragma once

#include <opkiln/op.h>

namespace opkiln {
namespace rowwise {

enum class Type : i32 { float16, bfloat16, float32, float64 };

// A contiguous tensor. Its data is null if the caller left it out.
struct Array {
  void* data;
  Type type;
};

// The streaming kernels' elements per thread and step, and their largest blocks.
constexpr int k_chunk = 8;
constexpr int k_streaming_threads = 512;

}  // namespace rowwise
}  // namespace opkiln
