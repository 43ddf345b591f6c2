// Checks a call's tensors before anything is written, and turns them into Arrays.
#pragma once

#include "array.h"

namespace opkiln::rowwise {

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 larger(i64 a, i64 b) { return a < b ? b : a; }

constexpr i64 size_of(Type type) {
  return type == Type::float64 ? 8 : (type == Type::float32 ? 4 : 2);
}

inline bool is_absent_or(Type type, const Array& array) {
  return array.data == nullptr || array.type == type;
}

// What a tensor has one element for.
enum class Extent { element, row, column };

class Arguments {
 public:
  // The last `dims` dimensions of `model` are a row. The other tensors are compared with it.
  Arguments(const Context& context, const char* name, const Tensor& model, i32 dims)
      : m_context(context), m_model_name(name), m_model(model), m_dims(dims) {
    if (dims < 1 || dims > model.ndim) {
      refuse(Failure::value, "dims must be from 1 to the %d dimensions of %s, not %d", model.ndim,
             name, dims);
      return;
    }
    for (i32 axis = 0; axis < model.ndim; ++axis) {
      (axis < model.ndim - dims ? m_rows : m_width) *= model.shape[axis];
    }
    if (m_width > k_max_width) {
      refuse(Failure::value, "a row of %s has %ld elements, and the limit is %ld", name, m_width,
             k_max_width);
    }
  }

  Array input(const char* name, const Tensor* tensor, Extent extent) {
    return add(name, tensor, extent, false);
  }

  Array output(const char* name, const Tensor* tensor, Extent extent) {
    return add(name, tensor, extent, true);
  }

  // From here on, a tensor with an element for each column has that for each of `samples` too.
  void split_into(i32 samples) {
    m_samples = samples;
    if (samples < 0 || samples > k_max_samples || (samples > 0 && m_rows % samples != 0)) {
      refuse(Failure::value, "samples must be from 0 to %d and divide the %ld rows of %s, not %d",
             k_max_samples, m_rows, m_model_name, samples);
    }
  }

  // For an input of any type and layout, which spans that many bytes.
  void note_input(const char* name, const Tensor& tensor, i64 bytes) {
    check_device(name, tensor);
    const u64 begin = reinterpret_cast<u64>(tensor.data);
    check_overlap({name, begin, begin + bytes, false});
  }

  template <class... Values>
  void refuse(Failure failure, const char* format, Values... values) {
    m_context.fail(failure, format, values...);
    m_valid = false;
  }

  bool valid() const { return m_valid; }
  i64 rows() const { return m_rows; }
  i32 width() const { return static_cast<i32>(m_width); }

  // Whether to compute in double precision.
  bool any_float64() const { return m_any_float64; }

 private:
  static constexpr i64 k_max_width = 1L << 30;
  static constexpr int k_max_tensors = 12;
  static constexpr i32 k_max_samples = 65535;  // A grid's height.

  struct Region {
    const char* name;
    u64 begin;
    u64 end;
    bool written;
  };

  __attribute__((noinline)) Array add(const char* name, const Tensor* tensor, Extent extent,
                                      bool written) {
    if (tensor == nullptr || !m_valid) {
      return {nullptr, Type::float32};
    }
    const Type type = check_type(name, tensor->dtype, extent);
    check_device(name, *tensor);
    check_shape(name, *tensor, extent);
    if (!tensor->is_contiguous()) {
      refuse(Failure::value, "%s must be contiguous; pass a contiguous copy", name);
    }
    const u64 begin = reinterpret_cast<u64>(tensor->data);
    if (m_valid && begin % tensor->dtype.bytes() != 0) {
      refuse(Failure::value, "%s is not aligned to its own dtype; pass a copy", name);
    }
    check_overlap({name, begin, begin + tensor->numel() * tensor->dtype.bytes(), written});
    return {tensor->data, type};
  }

  void check_device(const char* name, const Tensor& tensor) {
    if (tensor.device != m_model.device) {
      refuse(Failure::value, "%s must be on the same device as %s", name, m_model_name);
    }
  }

  Type check_type(const char* name, DType dtype, Extent extent) {
    if (dtype == k_float64) {
      m_any_float64 = true;
      return Type::float64;
    }
    if (dtype == k_float32) {
      return Type::float32;
    }
    if (extent == Extent::row) {
      refuse(Failure::type, "%s must be float32 or float64", name);
    } else if (dtype != k_float16 && dtype != k_bfloat16) {
      refuse(Failure::type, "%s must be float16, bfloat16, float32 or float64", name);
    }
    return dtype == k_float16 ? Type::float16 : Type::bfloat16;
  }

  void check_shape(const char* name, const Tensor& tensor, Extent extent) {
    if (extent == Extent::row) {
      if (tensor.numel() != m_rows) {
        refuse(Failure::value, "%s must have one element for each of the %ld rows of %s, not %ld",
               name, m_rows, m_model_name, tensor.numel());
      }
      return;
    }
    const i32 leading = extent == Extent::column && m_samples > 0 ? 1 : 0;
    const i32 ndim = extent == Extent::element ? m_model.ndim : leading + m_dims;
    if (tensor.ndim != ndim) {
      refuse(Failure::value, "%s must have %d dimensions to match %s, not %d", name, ndim,
             m_model_name, tensor.ndim);
      return;
    }
    for (i32 axis = 0; axis < ndim; ++axis) {
      const i64 expected = axis < leading ? m_samples : m_model.shape[m_model.ndim - ndim + axis];
      if (tensor.shape[axis] != expected) {
        refuse(Failure::value, "dimension %d of %s must be %ld to match %s, not %ld", axis, name,
               expected, m_model_name, tensor.shape[axis]);
      }
    }
  }

  void check_overlap(const Region& region) {
    for (int index = 0; index < m_region_count; ++index) {
      const Region& other = m_regions[index];
      if ((region.written || other.written) &&
          larger(region.begin, other.begin) < smaller(region.end, other.end)) {
        refuse(Failure::value, "%s overlaps %s; give each output its own memory", region.name,
               other.name);
      }
    }
    m_regions[m_region_count++] = region;
  }

  const Context& m_context;
  const char* m_model_name;
  const Tensor& m_model;
  i32 m_dims;
  i32 m_samples = 0;
  i64 m_rows = 1;
  i64 m_width = 1;
  bool m_valid = true;
  bool m_any_float64 = false;
  Region m_regions[k_max_tensors];
  int m_region_count = 0;
};

}  // namespace opkiln::rowwise
