#include "client/python/native/streams.hpp"

#include "client/runtime/gpu_device.hpp"

namespace opkiln::python {
namespace {

constexpr long long k_legacy_stream = 1;

void* to_stream(PyObject* number) {
  const long long handle = to_integer(number);
  return handle == k_legacy_stream ? nullptr : reinterpret_cast<void*>(handle);
}

// Null unless the module has been imported, and far enough to have that attribute.
Ref imported_attribute(PyObject* module_name, PyObject* name) {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  return module != nullptr ? optional_attribute(module, name) : nullptr;
}

void* current_torch_stream() {
  static PyObject* const module_name = interned("torch.cuda");
  static PyObject* const name = interned("is_initialized");
  const Ref is_initialised = imported_attribute(module_name, name);
  if (!is_initialised || call(is_initialised.get()).get() != Py_True) {
    return nullptr;
  }
  static PyObject* current_stream = nullptr;
  if (current_stream == nullptr) {
    const Ref helpers = own(PyImport_ImportModule("opkiln._tensors"));
    current_stream = attribute(helpers.get(), "current_stream").release();
  }
  const Ref index = own(PyLong_FromLong(client::current_gpu_device().index));
  return to_stream(call(current_stream, index.get()).get());
}

void* current_cupy_stream() try {
  static PyObject* const module_name = interned("cupy.cuda");
  static PyObject* const name = interned("get_current_stream");
  const Ref current_stream = imported_attribute(module_name, name);
  return current_stream ? to_stream(attribute(call(current_stream.get()).get(), "ptr").get())
                        : nullptr;
} catch (const PythonError&) {
  take_exception_text();  // CuPy cannot use the GPU, so it has no work there.
  return nullptr;
}

}  // namespace

std::optional<void*> stream_of_array(PyObject* array) try {
  static PyObject* const name = interned("__cuda_array_interface__");
  const Ref interface = optional_attribute(array, name);
  PyObject* stream = interface ? PyDict_GetItemString(interface.get(), "stream") : nullptr;
  return stream != nullptr && stream != Py_None ? std::optional(to_stream(stream)) : std::nullopt;
} catch (const PythonError&) {
  take_exception_text();  // That interface lacks some of DLPack's dtypes.
  return std::nullopt;
}

void* current_library_stream() {
  void* stream = current_torch_stream();
  return stream != nullptr ? stream : current_cupy_stream();
}

}  // namespace opkiln::python
