// opkiln._native's functions for the files that Triton and Inductor make.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

PyObject* find_files(PyObject* module, PyObject* fields);
PyObject* keep_files(PyObject* module, PyObject* fields);
PyObject* withdrawals(PyObject* module, PyObject* kind);
PyObject* files_folder(PyObject* module, PyObject* nothing);

}  // namespace opkiln::python
