#include "client/python/native/function.hpp"

#include <limits>

#include "client/python/native/boxed.hpp"
#include "client/python/native/invocation.hpp"
#include "client/runtime/scalar.hpp"

namespace opkiln::python {
namespace {

constexpr const char* k_handle_name = "opkiln.op";

struct FunctionState {
  Ref handle;
  const client::Op& op;
  const client::Function& function;
  std::string name;  // With any template arguments.
  LaunchOptions options;
};

struct LaunchState {
  Ref function;
  LaunchShape shape;
  std::optional<void*> stream;
  Ref configuration;  // It owns the stream.
};

PyTypeObject* g_launch_type = nullptr;

u32 read_extent(PyObject* number, const char* what) {
  if (PyIndex_Check(number) == 0) {
    throw Error(ErrorKind::type,
                fmt::format("a kernel's {} takes integers, not {}", what, type_name(number)));
  }
  const Py_ssize_t value = PyNumber_AsSsize_t(number, nullptr);
  if (value < 0 || value > std::numeric_limits<u32>::max()) {
    throw Error(ErrorKind::value,
                fmt::format("a kernel's {} cannot be {}", what, to_string(number)));
  }
  return static_cast<u32>(value);
}

Dim3 read_dim3(PyObject* object, const char* what) {
  if (!PyTuple_Check(object) && !PyList_Check(object)) {
    return {read_extent(object, what)};
  }
  const Ref extents = own(PySequence_Tuple(object));
  const Py_ssize_t count = PyTuple_Size(extents.get());
  if (count < 1 || count > 3) {
    throw Error(ErrorKind::value,
                fmt::format("a kernel's {} has 1 to 3 dimensions, not {}", what, count));
  }
  const auto extent = [&](Py_ssize_t axis) {
    return axis < count ? read_extent(PyTuple_GetItem(extents.get(), axis), what) : 1;
  };
  return {extent(0), extent(1), extent(2)};
}

// The protocol of cuda-python, and the attributes of torch's and CuPy's streams.
void* read_stream(PyObject* stream) {
  static PyObject* const protocol_name = interned("__cuda_stream__");
  static PyObject* const attribute_names[] = {interned("cuda_stream"), interned("ptr"),
                                              interned("native_handle")};
  Ref number = PyLong_Check(stream) ? share(stream) : nullptr;
  for (PyObject* name : attribute_names) {
    number = number ? std::move(number) : optional_attribute(stream, name);
  }
  if (const Ref protocol = number ? nullptr : optional_attribute(stream, protocol_name)) {
    number = own(PySequence_GetItem(call(protocol.get()).get(), 1));
  }
  if (!number) {
    throw Error(ErrorKind::type,
                fmt::format("a kernel's stream must be a CUDA stream or its handle, not {}",
                            type_name(stream)));
  }
  return reinterpret_cast<void*>(to_integer(number.get()));
}

PyObject* new_function(PyTypeObject* type, PyObject* arguments, PyObject*) {
  return guarded([&] {
    PyObject* handle = nullptr;
    const char* name = nullptr;
    int cooperative = 0;
    PyObject* cluster = Py_None;
    if (PyArg_ParseTuple(arguments, "Os|pO", &handle, &name, &cooperative, &cluster) == 0) {
      throw PythonError{};
    }
    const auto* op = static_cast<client::Op*>(PyCapsule_GetPointer(handle, k_handle_name));
    if (op == nullptr) {
      throw PythonError{};
    }
    const LaunchOptions options{cooperative != 0,
                                cluster == Py_None ? Dim3{} : read_dim3(cluster, "cluster")};
    return Boxed<FunctionState>::make(type, {share(handle), *op, op->find(name), name, options});
  });
}

PyObject* call_function(PyObject* self, PyObject* positional, PyObject* keywords) {
  return guarded([&] {
    const FunctionState& target = Boxed<FunctionState>::of(self);
    client::Argument::Value result;
    Invocation(positional, keywords, std::nullopt)
        .run([&](auto arguments, const auto& framework, auto& arena) {
          result = target.op.call(target.function, arguments, framework, arena);
        });
    return make_scalar(result);
  });
}

PyObject* configure_launch(PyObject* self, PyObject* key) {
  return guarded([&] {
    const Py_ssize_t count = PyTuple_Check(key) ? PyTuple_Size(key) : 1;
    if (count < 2 || count > 4) {
      throw Error(ErrorKind::type,
                  "a kernel is launched as kernel[grid, block](...), with "
                  "shared_bytes and stream as optional third and fourth items");
    }
    LaunchState launch{
        .function = share(self),
        .shape = {.grid = read_dim3(PyTuple_GetItem(key, 0), "grid"),
                  .block = read_dim3(PyTuple_GetItem(key, 1), "block"),
                  .shared_bytes =
                      count > 2 ? read_extent(PyTuple_GetItem(key, 2), "shared_bytes") : 0},
        .configuration = share(key)};
    if (PyObject* stream = count > 3 ? PyTuple_GetItem(key, 3) : Py_None; stream != Py_None) {
      launch.stream = read_stream(stream);
    }
    return Boxed<LaunchState>::make(g_launch_type, std::move(launch));
  });
}

PyObject* call_launch(PyObject* self, PyObject* positional, PyObject* keywords) {
  return guarded([&] {
    const LaunchState& launch = Boxed<LaunchState>::of(self);
    const FunctionState& target = Boxed<FunctionState>::of(launch.function.get());
    Invocation(positional, keywords, launch.stream)
        .with_current_stream_by_default()
        .run([&](auto arguments, const auto& framework, auto& arena) {
          target.op.launch(target.function, target.name, {launch.shape, target.options}, arguments,
                           framework, arena);
        });
    return share(Py_None);
  });
}

PyObject* parts_of_launch(PyObject* self, void*) {
  const LaunchState& launch = Boxed<LaunchState>::of(self);
  return PyTuple_Pack(2, launch.function.get(), launch.configuration.get());
}

PyObject* refuse_new_launch(PyTypeObject*, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError, "a launch is made by kernel[grid, block]");
}

// (name, C++ type, whether it is written, default), where the last is left out if there is none.
Ref describe_param(const client::Param& param) {
  const Ref name = make_text(param.name);
  const Ref type = make_text(param.type);
  const Ref value =
      param.default_value ? make_scalar(client::to_value(*param.default_value)) : nullptr;
  return own(PyTuple_Pack(value ? 4 : 3, name.get(), type.get(),
                          param.writable ? Py_True : Py_False, value.get()));
}

// (kind, doc, parameters or None if they are not known, the result's dtype or "").
Ref describe(const client::Function& function) {
  constexpr std::array k_kinds{"host", "kernel", "template", "variable", "constant"};
  const Ref params = function.symbol.empty() ? share(Py_None) : own(PyList_New(0));
  for (const client::Param& param : function.params) {
    if (param.kind != client::ParamKind::context &&
        PyList_Append(params.get(), describe_param(param).get()) != 0) {
      throw PythonError{};
    }
  }
  return own(Py_BuildValue("sOOs", k_kinds.at(static_cast<std::size_t>(function.kind)),
                           make_text(function.doc).get(), params.get(),
                           function.result ? client::dtype_name(*function.result).c_str() : ""));
}

PyObject* describe_function(PyObject* self, PyObject*) {
  return guarded([&] { return describe(Boxed<FunctionState>::of(self).function); });
}

std::optional<int> read_gpu(PyObject* index) {
  return index == Py_None ? std::nullopt : std::optional(static_cast<int>(to_integer(index)));
}

PyObject* describe_overloads(PyObject* self, PyObject* index) {
  return guarded([&] {
    const FunctionState& target = Boxed<FunctionState>::of(self);
    const client::Functions overloads = [&, gpu = read_gpu(index)] {
      GilReleased gil;
      return target.op.signatures(target.name, gpu, gil.requester());
    }();
    Ref list = own(PyList_New(0));
    for (const client::Function& overload : overloads) {
      if (PyList_Append(list.get(), describe(overload).get()) != 0) {
        throw PythonError{};
      }
    }
    return list;
  });
}

PyObject* read_variable(PyObject* self, PyObject* index) {
  return guarded([&] {
    const FunctionState& target = Boxed<FunctionState>::of(self);
    const auto [declared, bytes] = [&, gpu = read_gpu(index)] {
      GilReleased gil;
      return target.op.read(target.function, gpu, gil.requester());
    }();
    const client::Param& value = declared.params.at(0);
    return value.kind == client::ParamKind::scalar
               ? make_scalar(client::load_scalar(value.dtype, bytes.data()).value())
               : make_bytes(bytes);
  });
}

PyObject* write_variable(PyObject* self, PyObject* value_and_index) {
  return guarded([&] {
    const FunctionState& target = Boxed<FunctionState>::of(self);
    const std::optional<int> gpu = read_gpu(own(PySequence_GetItem(value_and_index, 1)).get());
    Invocation(own(PyTuple_GetSlice(value_and_index, 0, 1)).get(), nullptr, std::nullopt)
        .run([&](auto arguments, const auto& framework, auto& arena) {
          target.op.write(target.function, gpu, arguments, framework, arena);
        });
    return share(Py_None);
  });
}

}  // namespace

Ref make_handle(std::unique_ptr<client::Op> op) {
  Ref handle = own(PyCapsule_New(op.get(), k_handle_name, [](PyObject* capsule) {
    delete static_cast<client::Op*>(PyCapsule_GetPointer(capsule, k_handle_name));
  }));
  static_cast<void>(op.release());
  return handle;
}

Ref make_launch_type() {
  static PyGetSetDef properties[] = {{"_parts", parts_of_launch}, {}};
  PyType_Slot slots[] = {slot(Py_tp_new, refuse_new_launch),
                         slot(Py_tp_call, call_launch),
                         slot(Py_tp_getset, properties),
                         slot(Py_tp_dealloc, Boxed<LaunchState>::destroy),
                         {}};
  PyType_Spec launch{"opkiln._native.Launch", sizeof(Boxed<LaunchState>), 0, Py_TPFLAGS_DEFAULT,
                     slots};
  g_launch_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&launch)).release());
  return share(reinterpret_cast<PyObject*>(g_launch_type));
}

Ref make_function_type() {
  static PyMethodDef methods[] = {{"_describe", describe_function, METH_NOARGS},
                                  {"_describe_overloads", describe_overloads, METH_O},
                                  {"_read", read_variable, METH_O},
                                  {"_write", write_variable, METH_VARARGS},
                                  {}};
  PyType_Slot slots[] = {slot(Py_tp_new, new_function),
                         slot(Py_tp_call, call_function),
                         slot(Py_mp_subscript, configure_launch),
                         slot(Py_tp_methods, methods),
                         slot(Py_tp_dealloc, Boxed<FunctionState>::destroy),
                         {}};
  PyType_Spec function{"opkiln._native.Function", sizeof(Boxed<FunctionState>), 0,
                       Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return own(PyType_FromSpec(&function));
}

Ref make_scalar(const client::Argument::Value& value) {
  if (const auto* integer = std::get_if<client::Integer>(&value)) {
    return own(integer->value < 0 ? PyLong_FromLongLong(static_cast<i64>(integer->value))
                                  : PyLong_FromUnsignedLongLong(static_cast<u64>(integer->value)));
  }
  if (const auto* real = std::get_if<double>(&value)) {
    return own(PyFloat_FromDouble(*real));
  }
  const auto* flag = std::get_if<bool>(&value);
  return share(flag == nullptr ? Py_None : *flag ? Py_True : Py_False);
}

}  // namespace opkiln::python
