// What opkiln._system asks of C++: libraries, torch's build, GPUs and the CPU.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

void add_system_functions(PyObject* module);

}  // namespace opkiln::python
