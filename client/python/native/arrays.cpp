#include "client/python/native/arrays.hpp"

#include <cstdint>

#include "client/python/native/dlpack.hpp"

namespace opkiln::python {
namespace {

// NumPy's PyArrayInterface. The buffer protocol is not in Python 3.8's limited API.
struct ArrayStruct {
  static constexpr int k_native_order = 0x200;
  static constexpr int k_writable = 0x400;

  int two;
  int ndim;
  char kind;
  int item_bytes;
  int flags;
  const i64* shape;
  const i64* byte_strides;
  void* data;
};

std::optional<DType> dtype_of(const ArrayStruct& array) {
  // In the order of DLPack's codes.
  const std::size_t code = std::string_view("iuf??cb").find(array.kind);
  const int largest = code == DType::k_complex ? 16 : 8;
  if (code == std::string_view::npos || array.item_bytes > largest) {
    return std::nullopt;
  }
  return DType{static_cast<u8>(code), static_cast<u8>(8 * array.item_bytes), 1};
}

std::variant<client::TensorArgument, std::string> describe_array(PyObject* object,
                                                                 PyObject* capsule,
                                                                 client::Arena& arena) {
  const auto* array = static_cast<const ArrayStruct*>(PyCapsule_GetPointer(capsule, nullptr));
  if (array == nullptr) {
    throw PythonError{};
  }
  const std::optional<DType> dtype = dtype_of(*array);
  if (!dtype || (array->flags & ArrayStruct::k_native_order) == 0) {
    return fmt::format("has dtype {}, which no op takes",
                       to_string(attribute(object, "dtype").get()));
  }
  const std::span<i64> strides = arena.make<i64>(array->byte_strides != nullptr ? array->ndim : 0);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (array->byte_strides[axis] % array->item_bytes != 0 && array->shape[axis] > 1) {
      return "has strides that are not whole elements; pass a contiguous copy";
    }
    strides[axis] = array->byte_strides[axis] / array->item_bytes;
  }
  // A NumPy scalar exports a copy of itself.
  const bool is_copy = array->ndim == 0 && PyCapsule_GetContext(capsule) != object;
  return client::TensorArgument{
      .tensor = {.data = array->data,
                 .device = {Device::k_cpu, 0},
                 .ndim = array->ndim,
                 .dtype = *dtype,
                 .shape = array->shape,
                 .strides = strides.empty() ? nullptr : strides.data()},
      .read_only = is_copy || (array->flags & ArrayStruct::k_writable) == 0};
}

bool is_on_cuda(PyObject* producer) {
  const Ref device = own(PyObject_CallMethod(producer, "__dlpack_device__", nullptr));
  const auto type = static_cast<i32>(to_integer(own(PySequence_GetItem(device.get(), 0)).get()));
  return client::usable_device({type, 0}).is_cuda();
}

Ref request_capsule(PyObject* producer, void* stream) {
  // DLPack's number for the legacy default stream is 1, and 0 is not allowed.
  const long long number = stream != nullptr ? reinterpret_cast<std::intptr_t>(stream) : 1;
  const Ref old_options =
      own(is_on_cuda(producer) ? Py_BuildValue("{sL}", "stream", number) : PyDict_New());
  const Ref options = own(Py_BuildValue("{s(ii)}", "max_version", dlpack::k_major, 0));
  if (PyDict_Update(options.get(), old_options.get()) != 0) {
    throw PythonError{};
  }
  const Ref method = attribute(producer, "__dlpack__");
  const Ref nothing = own(PyTuple_New(0));
  PyObject* capsule = PyObject_Call(method.get(), nothing.get(), options.get());
  if (capsule == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();
    capsule = PyObject_Call(method.get(), nothing.get(), old_options.get());
  }
  return own(capsule);
}

// The capsule stays unconsumed, so dropping it calls the producer's deleter.
std::variant<client::TensorArgument, std::string> describe_capsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    return client::TensorArgument{*static_cast<Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"))};
  }
  const auto* managed =
      static_cast<dlpack::Managed*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) {
    throw PythonError{};
  }
  if (managed->version.major != dlpack::k_major) {
    return fmt::format("uses DLPack {}, which needs a newer opkiln", managed->version.major);
  }
  return client::TensorArgument{
      .tensor = managed->tensor,
      .read_only = (managed->flags & (dlpack::k_read_only | dlpack::k_copied)) != 0};
}

}  // namespace

Exported export_numpy(PyObject* object, client::Arena& arena) {
  static PyObject* const name = interned("__array_struct__");
  Exported exported{.capsule = optional_attribute(object, name)};
  if (exported.capsule) {
    exported.tensor_or_reason = describe_array(object, exported.capsule.get(), arena);
  }
  return exported;
}

Ref export_struct(PyObject* object) {
  static PyObject* const ctypes_mark = interned("_b_needsfree_");
  static PyObject* const dtype_name = interned("dtype");
  static PyObject* const names_name = interned("names");
  const Ref dtype = optional_attribute(object, dtype_name);
  const Ref fields = dtype ? optional_attribute(dtype.get(), names_name) : nullptr;
  const bool is_record =
      fields && fields.get() != Py_None && attribute(dtype.get(), "hasobject").get() == Py_False;
  return is_record || PyBytes_Check(object) || optional_attribute(object, ctypes_mark)
             ? own(PyBytes_FromObject(object))
             : nullptr;
}

bool speaks_dlpack(PyObject* object) {
  static PyObject* const name = interned("__dlpack__");
  return optional_attribute(object, name) != nullptr;
}

Exported export_dlpack(PyObject* object, void* stream) {
  Exported exported;
  try {
    exported.capsule = request_capsule(object, stream);
    exported.tensor_or_reason = describe_capsule(exported.capsule.get());
  } catch (const PythonError&) {
    exported.tensor_or_reason = "cannot be exported through DLPack: " + take_exception_text();
  }
  return exported;
}

}  // namespace opkiln::python
