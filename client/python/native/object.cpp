#include "client/python/native/object.hpp"

#include <unistd.h>

#include "base/error.hpp"

namespace opkiln::python {

PyObject* interned(const char* text) { return own(PyUnicode_InternFromString(text)).release(); }

Ref optional_attribute(PyObject* object, PyObject* name) {
  Ref found(PyObject_GetAttr(object, name));
  if (!found) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) {
      throw PythonError{};
    }
    PyErr_Clear();
  }
  return found;
}

long long to_integer(PyObject* object) {
  const long long value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    throw PythonError{};
  }
  return value;
}

std::string_view view_bytes(PyObject* bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) {
    throw PythonError{};
  }
  return {data, static_cast<std::size_t>(size)};
}

std::vector<std::string> read_strings(PyObject* list) {
  std::vector<std::string> strings;
  for (Py_ssize_t index = 0; index < PyList_Size(list); ++index) {
    strings.emplace_back(view_bytes(PyList_GetItem(list, index)));
  }
  return strings;
}

std::map<std::string, std::string> read_string_map(PyObject* dictionary) {
  std::map<std::string, std::string> strings;
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dictionary, &position, &name, &value) != 0;) {
    strings.emplace(view_bytes(name), view_bytes(value));
  }
  return strings;
}

std::string to_string(PyObject* object) {
  const Ref text = own(PyObject_Str(object));
  return std::string(
      view_bytes(own(PyUnicode_AsEncodedString(text.get(), "utf-8", "backslashreplace")).get()));
}

std::string type_name(PyObject* object) {
  return to_string(attribute(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__").get());
}

Ref make_text(std::string_view text) {
  return own(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

std::string take_exception_text() {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) {
    throw PythonError{};
  }
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Ref parts[] = {Ref(type), Ref(value), Ref(traceback)};
  const std::string text = to_string(value);
  return text.substr(0, text.find('\n'));
}

PyObject* error_type() {
  static PyObject* const type = PyErr_NewExceptionWithDoc(
      "opkiln.Error", "An op could not be built, loaded or run.", PyExc_RuntimeError, nullptr);
  return type;
}

void translate_exception() {
  // A signal handler's exception, or the allocator's, is the cause of ours.
  if (PyErr_Occurred() != nullptr) {
    return;
  }
  const auto raise = [](PyObject* type, const char* message) {
    if (const Ref text{PyUnicode_DecodeUTF8(message, std::ssize(std::string_view(message)),
                                            "backslashreplace")}) {
      PyErr_SetObject(type, text.get());
    }
  };
  try {
    throw;
  } catch (const Error& error) {
    raise(error.kind() == ErrorKind::type    ? PyExc_TypeError
          : error.kind() == ErrorKind::value ? PyExc_ValueError
                                             : error_type(),
          error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    raise(error_type(), error.what());
  }
}

namespace {

// Empty for what is no path: sys.path may hold anything.
std::string read_path(PyObject* path) {
  PyObject* bytes = nullptr;
  if (path == nullptr || PyUnicode_FSConverter(path, &bytes) == 0) {
    PyErr_Clear();
    return "";
  }
  return std::string(view_bytes(Ref(bytes).get()));
}

client::Caller describe_interpreter() {
  client::Caller caller = client::describe_caller();
  const Ref entries = own(PySequence_Tuple(PySys_GetObject("path")));
  for (Py_ssize_t index = 0; index < PyTuple_Size(entries.get()); ++index) {
    caller.package_dirs.push_back(read_path(PyTuple_GetItem(entries.get(), index)));
  }
  std::erase(caller.package_dirs, "");
  caller.python_prefix = read_path(PySys_GetObject("prefix"));
  return caller;
}

}  // namespace

client::Requester GilReleased::requester() {
  const auto has_raised = [] { return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0; };
  return {[this, has_raised] { return with_gil(has_raised); },
          [this] { return with_gil(describe_interpreter); }};
}

void GilReleased::take_back() {
  try {
    PyEval_RestoreThread(m_thread);
  } catch (...) {
    // At exit, Python ends a daemon thread by unwinding it, which would run our destructors
    // without the GIL. Waiting for the end is what Python 3.14 does itself.
    while (true) {
      pause();
    }
  }
}

}  // namespace opkiln::python
