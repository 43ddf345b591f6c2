// The layout of one tensor, or of a DTensor's local shard, kept without the tensor.
#pragma once

#include <utility>

#include "client/python/native/spans.hpp"
#include "client/python/native/torch.hpp"

namespace opkiln::python {

// A DTensor's two parts.
inline PyObject* local_name() {
  static PyObject* const name = interned("_local_tensor");
  return name;
}

inline PyObject* spec_name() {
  static PyObject* const name = interned("_spec");
  return name;
}

// What is remembered of one object of a table.
class Cell {
 public:
  Cell() = default;

  Cell(PyObject* object, client::Arena& arena) : m_type(share(type_of(object))) {
    const Torch* torch = Torch::of(object);
    Ref local;
    if (torch != nullptr && torch->intercepts_operators(object)) {
      m_spec = optional_attribute(object, spec_name());
      local = m_spec ? optional_attribute(object, local_name()) : nullptr;
      torch = local ? Torch::of(local.get()) : nullptr;
    }
    if (torch == nullptr) {
      return;
    }
    const auto described = torch->describe(local ? local.get() : object, arena);
    if (const Tensor* tensor = std::get_if<Tensor>(&described)) {
      m_torch = torch;
      m_local_type = local ? share(type_of(local.get())) : nullptr;
      m_tensor = *tensor;
      m_tensor.data = static_cast<char*>(tensor->data) + std::exchange(m_tensor.byte_offset, 0);
      m_tensor.device = client::usable_device(tensor->device);
      m_bytes = reach_in_bytes(m_tensor);
    }
  }

  // What the gradient of a plain parameter will most likely be.
  static Cell for_gradient_of(const Cell& param) {
    Cell cell;
    if (param.is_described() && !param.m_local_type) {
      cell.m_type = share(param.m_torch->tensor_type());
      cell.m_torch = param.m_torch;
      cell.m_tensor = param.m_tensor;
      cell.m_bytes = param.m_bytes;
    }
    return cell;
  }

  // False for what is missing, and for what no op takes as it is, such as a sparse tensor.
  bool is_described() const { return m_torch != nullptr; }

  const Tensor& tensor() const { return m_tensor; }
  u64 bytes() const { return m_bytes; }

  // Whether `object` is laid out as remembered, at an address that is written to `data`.
  bool matches(PyObject* object, void*& data) const {
    if (object == nullptr || type_of(object) != m_type.get()) {
      return object == nullptr && !m_type;
    }
    if (!m_local_type) {
      return !is_described() || m_torch->is_like(object, m_tensor, data);
    }
    const Ref spec = own(PyObject_GetAttr(object, spec_name()));
    const int is_equal = PyObject_RichCompareBool(spec.get(), m_spec.get(), Py_EQ);
    if (is_equal < 0) {
      throw PythonError{};
    }
    const Ref local = own(PyObject_GetAttr(object, local_name()));
    return is_equal != 0 && type_of(local.get()) == m_local_type.get() &&
           m_torch->is_like(local.get(), m_tensor, data);
  }

 private:
  static PyObject* type_of(PyObject* object) {
    return reinterpret_cast<PyObject*>(Py_TYPE(object));
  }

  Ref m_type;
  Ref m_local_type;
  Ref m_spec;
  const Torch* m_torch = nullptr;
  Tensor m_tensor{};
  u64 m_bytes = 0;
};

}  // namespace opkiln::python
