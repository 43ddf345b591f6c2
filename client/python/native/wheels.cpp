#include "client/python/native/wheels.hpp"

#include "client/protocol/connection.hpp"
#include "client/protocol/wheels.hpp"

namespace opkiln::python {
namespace {

using client::MessageKind;
using client::WheelSpec;

void require_success(bool has_succeeded) {
  if (!has_succeeded) {
    throw PythonError{};
  }
}

// A struct is a dictionary of its fields, and text is a str.
template <class Value>
void read_plain(PyObject* object, Value& value) {
  if constexpr (std::is_integral_v<Value>) {
    value = static_cast<Value>(to_integer(object));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    value = view_bytes(own(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape")).get());
  } else if constexpr (std::is_same_v<Value, Words>) {
    const Ref items = own(PySequence_Tuple(object));
    for (Py_ssize_t index = 0; index < PyTuple_Size(items.get()); ++index) {
      read_plain(PyTuple_GetItem(items.get(), index), value.emplace_back());
    }
  } else if constexpr (requires { typename Value::mapped_type; }) {
    Words names;
    Words values;
    read_plain(own(PyMapping_Keys(object)).get(), names);
    read_plain(own(PyMapping_Values(object)).get(), values);
    for (std::size_t index = 0; index < names.size(); ++index) {
      value[names[index]] = values.at(index);
    }
  } else {
    for_each_named_field(value, [&](const std::string& name, auto& field) {
      read_plain(own(PyMapping_GetItemString(object, name.c_str())).get(), field);
    });
  }
}

template <class Value>
Ref make_plain(const Value& value) {
  if constexpr (std::is_same_v<Value, bool>) {
    return share(value ? Py_True : Py_False);
  } else if constexpr (std::is_integral_v<Value>) {
    return own(PyLong_FromLongLong(static_cast<long long>(value)));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    return own(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "surrogateescape"));
  } else if constexpr (requires { value.front(); }) {
    Ref list = own(PyList_New(0));
    for (const auto& item : value) {
      require_success(PyList_Append(list.get(), make_plain(item).get()) == 0);
    }
    return list;
  } else {
    Ref dictionary = own(PyDict_New());
    const auto add = [&](const std::string& name, const auto& item) {
      require_success(
          PyDict_SetItem(dictionary.get(), make_plain(name).get(), make_plain(item).get()) == 0);
    };
    if constexpr (requires { typename Value::mapped_type; }) {
      std::ranges::for_each(value, [&](const auto& entry) { add(entry.first, entry.second); });
    } else {
      for_each_named_field(value, add);
    }
    return dictionary;
  }
}

// Reads the positional arguments into those fields.
template <class... Fields>
void read_arguments(PyObject* arguments, Fields&... fields) {
  if (PyTuple_Size(arguments) != sizeof...(fields)) {
    throw Error(ErrorKind::type, fmt::format("expected {} arguments", sizeof...(fields)));
  }
  Py_ssize_t index = 0;
  (read_plain(PyTuple_GetItem(arguments, index++), fields), ...);
}

std::string ask_about_wheel(MessageKind kind, const WheelSpec& spec, Descriptor* lease = nullptr) {
  GilReleased gil;
  return client::ask_daemon(kind, pack(spec), {}, gil.requester(), lease);
}

Ref list_wheels(MessageKind kind, const WheelSpec& spec) {
  return make_plain(unpack<std::vector<client::ListedWheel>>(ask_about_wheel(kind, spec)));
}

PyObject* find_wheels(PyObject*, PyObject* arguments) {
  return guarded([&] {
    WheelSpec spec;
    read_arguments(arguments, spec.key, spec.everywhere);
    return list_wheels(MessageKind::find_wheels, spec);
  });
}

PyObject* wheels_named(PyObject*, PyObject* arguments) {
  return guarded([&] {
    WheelSpec spec;
    read_arguments(arguments, spec.details.name);
    return list_wheels(MessageKind::wheels_named, spec);
  });
}

PyObject* fetch_wheel(PyObject*, PyObject* arguments) {
  return guarded([&] {
    WheelSpec spec;
    read_arguments(arguments, spec.key, spec.digest);
    Descriptor lease;
    const std::string path = ask_about_wheel(MessageKind::fetch_wheel, spec, &lease);
    if (path.empty()) {
      return share(Py_None);
    }
    lease.release();  // The daemon removes the file when this process ends, however it does.
    return own(PyUnicode_DecodeFSDefault(path.c_str()));
  });
}

PyObject* keep_wheel(PyObject*, PyObject* arguments) {
  return guarded([&] {
    WheelSpec spec;
    read_arguments(arguments, spec.key, spec.details, spec.path, spec.publishes, spec.compile_ms);
    spec.path = view_bytes(own(PyUnicode_EncodeFSDefault(PyTuple_GetItem(arguments, 2))).get());
    ask_about_wheel(MessageKind::keep_wheel, spec);
    return share(Py_None);
  });
}

PyObject* await_uploads(PyObject*, PyObject*) {
  return guarded([] {
    ask_about_wheel(MessageKind::finish_uploads, {});
    return share(Py_None);
  });
}

PyMethodDef g_wheel_functions[] = {
    {"find_wheels", find_wheels, METH_VARARGS},    {"wheels_named", wheels_named, METH_VARARGS},
    {"fetch_wheel", fetch_wheel, METH_VARARGS},    {"keep_wheel", keep_wheel, METH_VARARGS},
    {"await_uploads", await_uploads, METH_NOARGS}, {}};

}  // namespace

void add_wheel_functions(PyObject* module) {
  require_success(PyModule_AddFunctions(module, g_wheel_functions) == 0);
}

}  // namespace opkiln::python
