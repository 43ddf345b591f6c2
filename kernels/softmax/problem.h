// A checked call, as the CPU code and the kernels see it.
#pragma once

#include "rowwise/array.h"

#if defined(__CUDACC__) || defined(__CUDA__)
#define OPKILN_ON_EITHER __device__ __forceinline__
#else
#define OPKILN_ON_EITHER inline
#endif

namespace opkiln {
namespace softmax {

using namespace rowwise;

// Which columns of each row count. A row's number is split into three indices, the last fastest,
// and the mask has a stride for each.
struct Visibility {
  const u8* mask;  // Null for none.
  i64 strides[3];
  u32 middle_size;
  u32 inner_size;
  u32 queries;  // 0 unless it is causal.

  OPKILN_ON_EITHER const u8* mask_of(u32 row) const {
    const u32 rest = row / inner_size;
    return mask + rest / middle_size * strides[0] + rest % middle_size * strides[1] +
           row % inner_size * strides[2];
  }

  // How many columns from the first are not in the row's future. The last query sees them all.
  OPKILN_ON_EITHER i32 columns_of(u32 row, i32 width) const {
    const i64 count = queries == 0 ? width : i64(width) - queries + 1 + row % queries;
    return count < 0 ? 0 : i32(count);
  }
};

// Each y is proportional to 2 ^ ((sign * x - the row's largest such value) * steepness). Taking the
// difference before any rounded product keeps it exact for large scores.
struct Forward {
  Array x, y;
  i64 rows;
  i32 width;
  float sign;
  double steepness;
  Visibility visibility;
};

struct Backward {
  Array dy, y, dx;
  i64 rows;
  i32 width;
  double scale;
};

}  // namespace softmax
}  // namespace opkiln
