// For Python types that are written in C++.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

// A Python object that holds a State.
template <class State>
struct Boxed {
  PyObject header;
  State state;

  static State& of(PyObject* object) { return reinterpret_cast<Boxed*>(object)->state; }

  static Ref make(PyTypeObject* type, State&& moved) {
    Ref object = own(PyType_GenericAlloc(type, 0));
    new (&of(object.get())) State(std::move(moved));
    return object;
  }

  static void destroy(PyObject* object) {
    const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(object)));
    of(object).~State();
    reinterpret_cast<freefunc>(PyType_GetSlot(Py_TYPE(object), Py_tp_free))(object);
  }
};

template <class Callback>
PyType_Slot slot(int number, Callback* callback) {
  return {number, reinterpret_cast<void*>(callback)};
}

}  // namespace opkiln::python
