// opkiln._native's functions for whole wheels.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

// Adds them to the module.
void add_wheel_functions(PyObject* module);

}  // namespace opkiln::python
