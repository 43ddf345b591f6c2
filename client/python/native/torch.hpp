// Reads torch tensors without linking torch: through its C tables if it has them, else by calling
// methods.
#pragma once

#include "client/python/native/dlpack.hpp"
#include "client/python/native/libtorch.hpp"
#include "client/python/native/object.hpp"
#include "client/runtime/argument.hpp"

namespace opkiln::python {

class Torch {
 public:
  // Null unless `object` is a torch tensor.
  static const Torch* of(PyObject* object);

  // The same, but quicker, and blind until `of` has met a tensor.
  static const Torch* of_known(PyObject* object);

  // A tensor, or the reason why it has no memory that an op could use.
  std::variant<Tensor, std::string> describe(PyObject* tensor, client::Arena& arena) const;

  // Whether describe() would give `expected`, at an address that is written to `data`. Quicker.
  bool is_like(PyObject* tensor, const Tensor& expected, void*& data) const;

  // For a tensor whose memory need not hold its values. The shape and strides last only until
  // Python code runs.
  std::optional<Tensor> layout_of(PyObject* tensor, client::Arena& arena) const;

  // Null if there is no quick way to make one, or no memory.
  Ref empty(const Tensor& layout) const { return m_libtorch ? m_libtorch->empty(layout) : nullptr; }

  // Blind, like of_known.
  static bool is_dtype(PyObject* object);

  PyObject* tensor_type() const { return m_tensor_type.get(); }

  // Whether it is a Tensor or a Parameter itself, whose memory holds floats of 16 to 64 bits.
  bool is_plain_floats(PyObject* tensor) const;

  // True for fake tensors and wrappers, whose storage is not their value.
  bool intercepts_operators(PyObject* tensor) const;

  void* current_stream(Device device) const;

  // Tells autograd that the tensor was written to.
  void bump_version(PyObject* tensor) const;

  // Memory from the caching allocator, for the current stream. Drop the result with the GIL held.
  std::shared_ptr<void> allocate(Device device, u64 bytes, GilReleased& gil) const;

 private:
  Torch();

  Ref helper(const char* name) const { return attribute(m_helpers.get(), name); }
  Ref method(const char* name) const { return attribute(m_tensor_type.get(), name); }
  std::string explain(PyObject* tensor) const;
  bool is_plain(PyObject* tensor) const;
  Tensor read_by_table(PyObject* tensor, client::Arena& arena) const;
  Tensor read_by_methods(PyObject* tensor, client::Arena& arena) const;
  bool holds_its_values(PyObject* tensor, const Tensor& described) const;
  bool is_neg(PyObject* tensor) const;

  Ref m_helpers = own(PyImport_ImportModule("opkiln._tensors"));
  Ref m_tensor_type = helper("Tensor");
  Ref m_parameter_type = helper("Parameter");
  Ref m_dtype_type = helper("dtype");
  Ref m_dtypes = helper("DTYPES");
  Ref m_data_ptr = method("data_ptr");
  Ref m_get_device = method("get_device");
  Ref m_is_conj = method("is_conj");
  Ref m_is_neg = method("is_neg");
  Ref m_storage_offset = method("storage_offset");
  Ref m_stride = method("stride");
  const dlpack::Exchange* m_exchange = nullptr;
  std::optional<Libtorch> m_libtorch;
};

// Asks is_plain_floats of each item of a tuple that is not None.
PyObject* are_plain_floats(PyObject* module, PyObject* tensors);

}  // namespace opkiln::python
