// Owning references, errors and the GIL.
#pragma once

#include <Python.h>

#include <memory>

#include "client/protocol/requests.hpp"

namespace opkiln::python {

// Unwinds to the module's edge while a Python exception is set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

using Ref = std::unique_ptr<PyObject, Release>;

// Takes the result of a call that returns a new reference, or null with an exception.
inline Ref own(PyObject* object) {
  if (object == nullptr) {
    throw PythonError{};
  }
  return Ref(object);
}

inline Ref share(PyObject* object) {
  Py_INCREF(object);
  return Ref(object);
}

inline Ref attribute(PyObject* object, const char* name) {
  return own(PyObject_GetAttrString(object, name));
}

template <class... Objects>
Ref call(PyObject* function, Objects*... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

// For names that are looked up often. It is never freed.
PyObject* interned(const char* text);

// Null if there is no such attribute.
Ref optional_attribute(PyObject* object, PyObject* name);

long long to_integer(PyObject* object);
std::string_view view_bytes(PyObject* bytes);
std::vector<std::string> read_strings(PyObject* list);
std::map<std::string, std::string> read_string_map(PyObject* dictionary);
std::string to_string(PyObject* object);
std::string type_name(PyObject* object);
Ref make_text(std::string_view text);

inline Ref make_bytes(std::string_view bytes) {
  return own(PyBytes_FromStringAndSize(bytes.data(), std::ssize(bytes)));
}

// From a dictionary that has each field by name, with bytes for its texts.
template <class Struct>
Struct read_struct(PyObject* fields) {
  Struct whole;
  for_each_named_field(whole, [&]<class Field>(const std::string& name, Field& field) {
    const Ref value = own(PyMapping_GetItemString(fields, name.c_str()));
    if constexpr (std::is_integral_v<Field>) {
      field = static_cast<Field>(to_integer(value.get()));
    } else if constexpr (std::is_same_v<Field, std::string>) {
      field = view_bytes(value.get());
    } else if constexpr (std::is_same_v<Field, Words>) {
      field = read_strings(value.get());
    } else {
      field = read_string_map(value.get());
    }
  });
  return whole;
}

// Clears the exception that is set and gives its first line. One such as KeyboardInterrupt is
// thrown on.
std::string take_exception_text();

// opkiln.Error.
PyObject* error_type();

// Sets the Python exception for the C++ one that is being handled.
void translate_exception();

// The edge between Python and C++: `body` returns a Ref.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    // The exception is set already.
  } catch (const std::exception&) {
    translate_exception();
  }
  return nullptr;
}

class GilReleased {
 public:
  GilReleased() : m_thread(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { take_back(); }

  // Runs `body` with the GIL, on the thread that released it.
  template <class Body>
  auto with_gil(const Body& body) {
    take_back();
    const auto release = [](PyThreadState*) { PyEval_SaveThread(); };
    const std::unique_ptr<PyThreadState, decltype(release)> held(m_thread, release);
    return body();
  }

  // Runs signal handlers during a wait, and reads the environment only with the GIL.
  client::Requester requester();

 private:
  void take_back();

  PyThreadState* m_thread;
};

}  // namespace opkiln::python
