// opkiln._native. _native.pyi describes it.
#include "client/python/native/call_cache.hpp"
#include "client/python/native/extension.hpp"
#include "client/python/native/function.hpp"
#include "client/python/native/layout_cache.hpp"
#include "client/python/native/stored_files.hpp"
#include "client/python/native/system.hpp"
#include "client/python/native/torch.hpp"
#include "client/python/native/wheels.hpp"

namespace opkiln::python {
namespace {

client::OpSpec read_spec(PyObject* arguments, std::string& directory) {
  const char* start = nullptr;
  const char* op = nullptr;
  PyObject* source = nullptr;
  PyObject* defines = nullptr;
  PyObject* include_dirs = nullptr;
  PyObject* flags = nullptr;
  if (PyArg_ParseTuple(arguments, "yOO!O!O!y", &op, &source, &PyDict_Type, &defines, &PyList_Type,
                       &include_dirs, &PyList_Type, &flags, &start) == 0) {
    throw PythonError{};
  }
  directory = start;
  client::OpSpec spec{.op = op,
                      .defines = read_string_map(defines),
                      .include_dirs = read_strings(include_dirs),
                      .flags = read_strings(flags)};
  if (source != Py_None) {
    spec.source = view_bytes(source);
  }
  return spec;
}

// Relative paths start at `directory`. If that is empty, it becomes the working directory.
std::unique_ptr<client::Op> load_without_gil(const client::OpSpec& spec, std::string& directory) {
  GilReleased gil;
  client::Requester requester = gil.requester();
  requester.describe = [&, describe = requester.describe] {
    client::Caller caller = describe();
    directory = caller.directory = directory.empty() ? caller.directory : directory;
    return caller;
  };
  return std::make_unique<client::Op>(spec, requester);
}

PyObject* load(PyObject*, PyObject* arguments) {
  return guarded([&] {
    std::string directory;
    std::unique_ptr<client::Op> op = load_without_gil(read_spec(arguments, directory), directory);
    const Ref names = own(PyList_New(0));
    for (const std::string& function : op->public_names()) {
      if (PyList_Append(names.get(), make_text(function).get()) != 0) {
        throw PythonError{};
      }
    }
    const Ref name = make_text(op->name());
    return own(Py_BuildValue("OOOy", make_handle(std::move(op)).get(), name.get(), names.get(),
                             directory.c_str()));
  });
}

PyObject* extension(PyObject*, PyObject* arguments) {
  return guarded([&] { return obtain_extension(arguments); });
}

PyObject* private_folder(PyObject*, PyObject*) { return guarded(make_private_folder); }

// Unlike setattr, this leaves the type's slot as it is, so that Python's own calls stay native.
PyObject* show_method(PyObject*, PyObject* arguments) {
  PyObject* type = nullptr;
  PyObject* name = nullptr;
  PyObject* method = nullptr;
  if (PyArg_ParseTuple(arguments, "O!UO", &PyType_Type, &type, &name, &method) == 0 ||
      PyObject_GenericSetAttr(type, name, method) != 0) {
    return nullptr;
  }
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type));
  return share(Py_None).release();
}

PyMethodDef g_module_functions[] = {{"load", load, METH_VARARGS},
                                    {"show_method", show_method, METH_VARARGS},
                                    {"extension", extension, METH_VARARGS},
                                    {"find_files", find_files, METH_O},
                                    {"keep_files", keep_files, METH_O},
                                    {"withdrawals", withdrawals, METH_O},
                                    {"files_folder", files_folder, METH_NOARGS},
                                    {"are_plain_floats", are_plain_floats, METH_O},
                                    {"private_folder", private_folder, METH_NOARGS},
                                    {}};
PyModuleDef g_module{PyModuleDef_HEAD_INIT, "opkiln._native", nullptr, -1, g_module_functions};

Ref make_module() {
  Ref module = own(PyModule_Create(&g_module));
  add_system_functions(module.get());
  if (PyObject_SetAttrString(module.get(), "Error", error_type()) != 0 ||
      PyObject_SetAttrString(module.get(), "Function", make_function_type().get()) != 0 ||
      PyObject_SetAttrString(module.get(), "CallCache", make_call_cache_type().get()) != 0 ||
      PyObject_SetAttrString(module.get(), "Launch", make_launch_type().get()) != 0 ||
      PyObject_SetAttrString(module.get(), "TensorLayoutCache", make_layout_cache_type().get()) !=
          0 ||
      PyModule_AddStringConstant(module.get(), "VERSION", OPKILN_VERSION) != 0) {
    throw PythonError{};
  }
  add_wheel_functions(module.get());
  return module;
}

}  // namespace
}  // namespace opkiln::python

extern "C" [[gnu::visibility("default")]] PyObject* PyInit__native() {
  return opkiln::python::guarded(opkiln::python::make_module);
}
