// Functions that libtorch exports. Each takes a few nanoseconds, where the method of the same name
// takes a hundred and gives up the GIL. Without them a planned step is almost four times slower.
#pragma once

#include <opkiln/op.h>

#include <cstddef>
#include <optional>

#include "client/python/native/object.hpp"

namespace opkiln::python {

class Libtorch {
 public:
  // `implementation` is the TensorImpl of the tensor `sample`. Nothing if this torch lacks one of
  // the functions, or keeps that pointer elsewhere.
  static std::optional<Libtorch> find(PyObject* sample, const void* implementation);

  bool is_neg(PyObject* tensor) const { return m_is_neg(unwrap(tensor)); }

  // False if this torch has no such function, or the tensor no plain storage. The result's shape
  // and strides point into the tensor.
  bool describe(PyObject* tensor, Tensor& described) const;

  // A new tensor with the device, dtype, shape and strides of `layout`. Null if this torch has no
  // such function, if the dtype is no float, or if there is no memory.
  Ref empty(const Tensor& layout) const;

  void bump_version(PyObject* tensor) const {
    // An inference tensor has no version counter.
    if (!m_is_inference(unwrap(tensor))) {
      m_bump_version(unwrap(tensor));
    }
  }

 private:
  // An at::Tensor, which is one pointer to a TensorImpl.
  using Handle = const void*;

  const Handle& unwrap(PyObject* tensor) const { return reinterpret_cast<Handle*>(tensor)[m_word]; }

  std::size_t m_word = 0;
  bool (*m_is_neg)(const Handle&) = nullptr;
  bool (*m_is_inference)(const Handle&) = nullptr;
  void (*m_bump_version)(const Handle&) = nullptr;
  // Older releases lack these.
  void (*m_describe)(const Handle&, Tensor*, bool) = nullptr;
  i32 (*m_empty)(i64 ndim, const i64* shape, const i64* strides, i32 dtype, i32 device_type,
                 i32 device_index, Handle** made) = nullptr;
  i32 (*m_delete)(Handle*) = nullptr;
  PyObject* (*m_wrap)(const Handle&) = nullptr;
};

}  // namespace opkiln::python
