// Checks a call's mask, and works out where each row's part of it lies.
#pragma once

#include "problem.h"
#include "rowwise/arguments.h"

namespace opkiln::softmax {

// Neighbouring dimensions count as one where a single stride serves both.
inline void check_mask(Arguments& arguments, const Tensor& x, const Tensor& mask,
                       Visibility& visibility) {
  const i32 missing = x.ndim - mask.ndim;
  if (mask.dtype.bits != 8 ||
      (mask.dtype.code != DType::k_bool && mask.dtype.code != DType::k_uint)) {
    return arguments.refuse(Failure::type, "mask must be bool or uint8");
  }
  if (mask.ndim == 0 || missing < 0 || mask.shape[mask.ndim - 1] != arguments.width() ||
      (arguments.width() > 1 && arguments.rows() > 0 && mask.strides[mask.ndim - 1] != 1)) {
    return arguments.refuse(Failure::value,
                            "mask must broadcast to x, and end in its %d columns, contiguously",
                            arguments.width());
  }
  i64 sizes[3] = {1, 1, 1};
  i64 span = arguments.width();
  for (i32 axis = x.ndim - 2, group = 2; axis >= 0; --axis) {
    const i64 size = axis < missing ? 1 : mask.shape[axis - missing];
    const i64 stride = size == 1 ? 0 : mask.strides[axis - missing];
    if ((size != 1 && size != x.shape[axis]) || stride < 0) {
      return arguments.refuse(Failure::value,
                              "dimension %d of mask must be 1 or %ld, and run forwards",
                              axis - missing, x.shape[axis]);
    }
    if (x.shape[axis] == 1 || arguments.rows() == 0) {
      continue;
    }
    if (sizes[group] > 1 && stride != visibility.strides[group] * sizes[group] && --group < 0) {
      return arguments.refuse(
          Failure::value,
          "mask has over three strides for the rows of x; pass a contiguous copy of x's shape");
    }
    visibility.strides[group] = sizes[group] == 1 ? stride : visibility.strides[group];
    sizes[group] *= x.shape[axis];
    span += (size - 1) * stride;
  }
  arguments.note_input("mask", mask, span);
  visibility.mask = static_cast<const u8*>(mask.data);
  visibility.middle_size = static_cast<u32>(sizes[1]);
  visibility.inner_size = static_cast<u32>(sizes[2]);
}

inline Visibility check_visibility(Arguments& arguments, const Tensor& x, const Tensor* mask,
                                   bool causal) {
  Visibility visibility{};
  if (!arguments.valid()) {
    return visibility;
  }
  if ((mask != nullptr || causal) && arguments.rows() >> 32 != 0) {
    arguments.refuse(Failure::value, "a masked or causal call has fewer than 2^32 rows; split x");
  } else if (causal && x.ndim < 2) {
    arguments.refuse(Failure::value, "causal needs x to have rows and columns");
  } else if (mask != nullptr) {
    check_mask(arguments, x, *mask, visibility);
  }
  visibility.queries = causal && arguments.valid() ? static_cast<u32>(x.shape[x.ndim - 2]) : 0;
  return visibility;
}

}  // namespace opkiln::softmax
