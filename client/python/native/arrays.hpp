// Arrays that describe themselves by NumPy's protocol or by DLPack's.
#pragma once

#include "client/python/native/object.hpp"
#include "client/runtime/argument.hpp"

namespace opkiln::python {

// The capsule keeps the memory alive.
struct Exported {
  Ref capsule;
  std::variant<client::TensorArgument, std::string> tensor_or_reason;
};

// No capsule if `object` is not from NumPy.
Exported export_numpy(PyObject* object, client::Arena& arena);

// The bytes of a ctypes value, a NumPy record or a bytes object; else null.
Ref export_struct(PyObject* object);

bool speaks_dlpack(PyObject* object);

// Has the producer make the data ready for work on `stream`.
Exported export_dlpack(PyObject* object, void* stream);

}  // namespace opkiln::python
