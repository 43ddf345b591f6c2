#include "client/python/native/libtorch.hpp"

#include <dlfcn.h>

namespace opkiln::python {
namespace {

template <class Pointer>
bool find_symbol(void* library, const char* name, Pointer& pointer) {
  pointer = reinterpret_cast<Pointer>(dlsym(library, name));
  return pointer != nullptr;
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

}  // namespace opkiln::python
