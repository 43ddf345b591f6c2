// Checks the tensor lists and options of a call, before anything is written, and turns each
// position of the lists into an Item. Every check returns false after recording the failure.
#pragma once

#include "adam_rule.h"

// Checks run once a tensor, so the time to compile them matters more than their speed.
#define OPKILN_COLD __attribute__((noinline, minsize))

namespace opkiln {

inline OPKILN_COLD Format format_of(DType dtype) {
  static constexpr DType k_dtypes[] = {k_float32, k_bfloat16, k_float16,
                                       k_float64, k_int32,    k_int64};
  u8 format = 1;
  for (const DType& known : k_dtypes) {
    if (__builtin_bit_cast(u32, dtype) == __builtin_bit_cast(u32, known)) {
      return static_cast<Format>(format);
    }
    ++format;
  }
  return Format::none;
}

inline OPKILN_COLD i64 size_of(const Tensor& tensor) { return tensor.numel(); }

// Whether the elements fill one block of memory, in any order of the axes.
inline OPKILN_COLD bool is_dense(const Tensor& tensor, i64 size) {
  for (i64 covered = 1; covered < size;) {
    i32 axis = 0;
    while (axis < tensor.ndim && (tensor.shape[axis] == 1 || tensor.strides[axis] != covered)) {
      ++axis;
    }
    if (axis == tensor.ndim) {
      return false;
    }
    covered *= tensor.shape[axis];
  }
  return true;
}

// Whether equally large tensors hold their elements in the same order.
inline OPKILN_COLD bool is_ordered_like(const Tensor& tensor, const Tensor& model) {
  bool same = tensor.ndim == model.ndim;
  for (i32 axis = 0; same && axis < tensor.ndim; ++axis) {
    same = tensor.shape[axis] == model.shape[axis] &&
           (tensor.shape[axis] == 1 || tensor.strides[axis] == model.strides[axis]);
  }
  return same || (tensor.is_contiguous() && model.is_contiguous());
}

inline OPKILN_COLD bool check_range(const Context& context, const char* name, double value,
                                    double lowest, double limit, const char* range) {
  const bool fits = value >= lowest && value < limit;
  if (!fits) {
    context.fail(Failure::value, "'%s' is %g, but must be %s", name, value, range);
  }
  return fits;
}

inline bool check_finite(const Context& context, const char* name, double value) {
  return check_range(context, name, value, -__DBL_MAX__, __builtin_inf(), "finite");
}

inline bool check_fraction(const Context& context, const char* name, double value) {
  return check_range(context, name, value, 0, 1, "at least 0 and less than 1");
}

inline bool check_not_negative(const Context& context, const char* name, double value) {
  return check_range(context, name, value, 0, __builtin_inf(), "finite and at least 0");
}

inline bool check_step(const Context& context, i64 step) {
  return check_range(context, "step", static_cast<double>(step), 1, __builtin_inf(),
                     "at least 1: the first step is number 1");
}

inline OPKILN_COLD bool check(const Context& context, const Moments& moments) {
  return check_fraction(context, "beta1", moments.beta1) &&
         check_fraction(context, "beta2", moments.beta2) &&
         check_not_negative(context, "eps", moments.eps);
}

inline OPKILN_COLD bool check(const Context& context, const Descent& descent) {
  return (descent.lr.format != Format::none || check_finite(context, "lr", descent.lr.value)) &&
         check_finite(context, "weight_decay", descent.weight_decay) &&
         check_finite(context, "grad_multiplier", descent.grad_multiplier);
}

struct List {
  const char* name = nullptr;
  const TensorList* tensors = nullptr;  // Null if the caller left it out.
  bool is_optional = false;             // Then it may also hold None.
};

// The first list gives the others their lengths, sizes and layouts.
struct Lists {
  List operands[k_max_operands] = {};
  u32 modes = 0;
  const i64* salts = nullptr;  // One for each position. By default they are the positions.

  i64 size() const { return operands[0].tensors->size; }

  // Null for an operand that is absent at this position.
  const Tensor* at(int operand, i64 index) const {
    const TensorList* tensors = operands[operand].tensors;
    return tensors == nullptr || (*tensors)[index].is_none() ? nullptr : tensors->items + index;
  }

  OPKILN_COLD Item item(i64 index, double step_number) const {
    Item item;
    item.is_double = false;
    u32 useful_modes = 0;
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Tensor* tensor = at(operand, index);
      item.data[operand] = tensor != nullptr ? tensor->data : nullptr;
      item.formats[operand] = tensor != nullptr ? format_of(tensor->dtype) : Format::none;
      item.is_double |= item.formats[operand] == Format::float64;
      const bool is_dithered =
          item.formats[operand] == Format::bfloat16 && k_dithered >> operand & 1;
      useful_modes |= is_dithered ? k_dithers : 0;
    }
    useful_modes |= item.formats[Operand::copy] != Format::none ? k_follows : 0;
    item.modes = modes & useful_modes;
    item.size = size_of(*at(0, index));
    item.salt = static_cast<u32>(salts != nullptr ? salts[index] : index);
    item.position = {index, step_number};
    return item;
  }
};

// What an op accepts, and what its rule does to each operand.
struct Demands {
  Device device;
  bool takes_double;
  u32 reads;
  u32 writes;
};

// An output may be exactly an input's memory, as in an in-place scale. State shares with nothing.
inline OPKILN_COLD bool clash(const Tensor& a, const Tensor& b, i64 size, u32 pair,
                              const Demands& demands) {
  const auto a_begin = reinterpret_cast<i64>(a.data);
  const auto b_begin = reinterpret_cast<i64>(b.data);
  if (a_begin >= b_begin + size * b.dtype.bytes() || b_begin >= a_begin + size * a.dtype.bytes()) {
    return false;
  }
  const bool coincide = a_begin == b_begin && a.dtype.bits == b.dtype.bits;
  return (pair & demands.writes & (coincide ? demands.reads : ~0U)) != 0;
}

inline OPKILN_COLD bool check_tensor(const Context& context, const Lists& lists, int operand,
                                     i64 index, const Demands& demands) {
  // With a precision of 0, printf writes nothing for the index 0.
  const bool is_list = lists.size() > 1;
  const auto refuse = [&](Failure failure, const char* fault, const char* other = "") OPKILN_COLD {
    context.fail(failure, "'%s'%s%.*ld%s %s%s%s", lists.operands[operand].name, is_list ? "[" : "",
                 is_list ? 1 : 0, index, is_list ? "]" : "", fault, other, *other != 0 ? "'" : "");
    return false;
  };
  const Tensor* tensor = lists.at(operand, index);
  if (tensor == nullptr) {
    return lists.operands[operand].is_optional || refuse(Failure::type, "must not be None");
  }
  const Format format = format_of(tensor->dtype);
  if (format == Format::none ||
      format > (demands.takes_double ? Format::float64 : Format::float16)) {
    return refuse(Failure::type, demands.takes_double
                                     ? "must have the dtype float32, float16, bfloat16 or float64"
                                     : "must have the dtype float32, float16 or bfloat16");
  }
  if (operand == Operand::p && format == Format::float16 && (lists.modes & k_dithers) != 0) {
    return refuse(
        Failure::type,
        "has the dtype float16, but stochastic rounding is for bfloat16; use master weights");
  }
  if (tensor->device != demands.device) {
    return refuse(Failure::value, demands.device.is_cuda()
                                      ? "must be on the same device as the call's other tensors"
                                      : "must be on the CPU device; fused_optim serves GPUs");
  }
  const Tensor& model = *lists.at(0, index);
  const i64 size = size_of(*tensor);
  if (size != size_of(model)) {
    return refuse(Failure::value, "must have as many elements as '", lists.operands[0].name);
  }
  if (!is_dense(*tensor, size)) {
    return refuse(Failure::value, "has gaps or repeats in its layout; pass a contiguous tensor");
  }
  if (!is_ordered_like(*tensor, model)) {
    return refuse(Failure::value, "must have the same layout (strides) as '",
                  lists.operands[0].name);
  }
  for (int earlier = 0; earlier < operand; ++earlier) {
    const Tensor* other = lists.at(earlier, index);
    if (other != nullptr && clash(*tensor, *other, size, 1U << operand | 1U << earlier, demands)) {
      return refuse(Failure::value, "must not share memory with '", lists.operands[earlier].name);
    }
  }
  return true;
}

inline OPKILN_COLD bool check_length(const Context& context, const Lists& lists, const char* name,
                                     const TensorList& tensors) {
  if (tensors.size != lists.size()) {
    context.fail(Failure::value, "'%s' has %ld tensors, but '%s' has %ld", name, tensors.size,
                 lists.operands[0].name, lists.size());
  }
  return tensors.size == lists.size();
}

inline OPKILN_COLD bool check(const Context& context, const Lists& lists, const Demands& demands) {
  for (int operand = 0; operand < k_max_operands; ++operand) {
    const List& list = lists.operands[operand];
    if (list.tensors == nullptr) {
      continue;
    }
    if (!check_length(context, lists, list.name, *list.tensors)) {
      return false;
    }
    for (i64 index = 0; index < lists.size(); ++index) {
      if (!check_tensor(context, lists, operand, index, demands)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace opkiln
