#include "client/python/native/libtorch.hpp"

#include <dlfcn.h>

namespace opkiln::python {
namespace {

template <class Pointer>
bool find_symbol(void* library, const char* name, Pointer& pointer) {
  pointer = reinterpret_cast<Pointer>(dlsym(library, name));
  return pointer != nullptr;
}

// torch's number for a float type, which its saved models fix.
std::optional<i32> scalar_type(DType dtype) {
  for (const auto& [known, number] :
       {std::pair(k_float16, 5), {k_float32, 6}, {k_float64, 7}, {k_bfloat16, 15}}) {
    if (dtype == known) {
      return number;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Libtorch> Libtorch::find(PyObject* sample, const void* implementation) {
  Libtorch found;
  // The at::Tensor follows the object's header, in many releases after a flag.
  found.m_word = sizeof(PyObject) / sizeof(Handle);
  found.m_word += found.unwrap(sample) != implementation;
  // A null handle searches the program, into which torch may be linked.
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (found.unwrap(sample) == implementation &&
      find_symbol(library, "_ZN2at6native6is_negERKNS_6TensorE", found.m_is_neg) &&
      find_symbol(library, "_ZN2at6native12is_inferenceERKNS_6TensorE", found.m_is_inference) &&
      find_symbol(library, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
                  found.m_bump_version)) {
    find_symbol(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb", found.m_describe);
    void* bindings = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
    if (find_symbol(library, "aoti_torch_delete_tensor_object", found.m_delete) &&
        find_symbol(bindings, "_Z16THPVariable_WrapRKN2at10TensorBaseE", found.m_wrap)) {
      find_symbol(library, "aoti_torch_empty_strided", found.m_empty);
    }
    return found;
  }
  return std::nullopt;
}

bool Libtorch::describe(PyObject* tensor, Tensor& described) const {
  try {
    if (m_describe != nullptr) {
      m_describe(unwrap(tensor), &described, false);
    }
    return m_describe != nullptr;
  } catch (...) {
    return false;
  }
}

Ref Libtorch::empty(const Tensor& layout) const {
  const std::optional<i32> dtype = scalar_type(layout.dtype);
  const bool is_cuda = layout.device.is_cuda();
  Handle* made = nullptr;
  if (m_empty == nullptr || !dtype || (!is_cuda && layout.device.type != Device::k_cpu) ||
      m_empty(layout.ndim, layout.shape, layout.strides, *dtype, is_cuda ? 1 : 0,
              is_cuda ? layout.device.index : -1, &made) != 0) {
    return nullptr;
  }
  const std::unique_ptr<Handle, decltype(m_delete)> tensor(made, m_delete);
  return own(m_wrap(*tensor));
}

}  // namespace opkiln::python
