// The native half of opkiln/torch/_row_routes.py. In Python, its checks outlast a small op.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

// Takes a tuple of torch tensors and Nones. True if the memory of each tensor holds its values, as
// floats of 16 to 64 bits.
PyObject* are_plain_floats(PyObject* module, PyObject* tensors);

// Takes (rules, get_function, shape, x, *rest), where the rules are _row_routes.py's. If they find
// nothing at all unusual and x ends in `shape`, makes a y like x, calls
// get_function()(x, y, *rest, len(shape)) and gives y. Otherwise gives None, having done nothing.
PyObject* try_row_call(PyObject* module, PyObject* arguments);

}  // namespace opkiln::python
