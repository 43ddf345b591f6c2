#include "client/python/native/call_cache.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "client/python/native/boxed.hpp"
#include "client/python/native/torch.hpp"

namespace opkiln::python {
namespace {

constexpr std::size_t k_most_prepared_calls = 1024;

// A call's tensors, and as bytes everything else about it but their addresses and values.
class CallSignature {
 public:
  explicit CallSignature(PyObject* arguments) {
    m_bytes.reserve(1024);
    m_tensors.reserve(8);
    add(arguments, 2);
  }

  // False if an argument is of a type that might change unseen.
  bool is_complete() const { return m_is_complete; }
  std::string_view bytes() const { return m_bytes; }
  PyObject* tensor(std::size_t index) const { return m_tensors[index].get(); }

  std::optional<std::size_t> index_of(PyObject* object) const {
    const auto found = std::ranges::find(m_tensors, object, &Ref::get);
    return found == m_tensors.end() ? std::nullopt : std::optional(found - m_tensors.begin());
  }

 private:
  template <class... Values>
  void append(const Values&... values) {
    (m_bytes.append(reinterpret_cast<const char*>(&values), sizeof(Values)), ...);
  }

  // Each entry begins with an address that is never reused: a singleton's, or a type's.
  void add(PyObject* object, int depth) {
    if (object == Py_None || PyBool_Check(object) || Torch::is_dtype(object)) {
      append(reinterpret_cast<std::uintptr_t>(object));
    } else if (PyFloat_CheckExact(object)) {
      append(reinterpret_cast<std::uintptr_t>(&PyFloat_Type), PyFloat_AsDouble(object));
    } else if (PyLong_CheckExact(object)) {
      int overflow = 0;
      append(reinterpret_cast<std::uintptr_t>(&PyLong_Type),
             PyLong_AsLongLongAndOverflow(object, &overflow));
      m_is_complete = m_is_complete && overflow == 0;
    } else if (const Torch* torch = Torch::of(object)) {
      add_tensor(*torch, object);
    } else if (depth > 0 && (PyTuple_Check(object) || PyList_Check(object))) {
      const Ref items = PyTuple_Check(object) ? share(object) : own(PyList_AsTuple(object));
      const Py_ssize_t count = PyTuple_Size(items.get());
      append(reinterpret_cast<std::uintptr_t>(&PyTuple_Type), count);
      for (Py_ssize_t index = 0; index < count; ++index) {
        add(PyTuple_GetItem(items.get(), index), depth - 1);
      }
    } else {
      m_is_complete = false;
    }
  }

  void add_tensor(const Torch& torch, PyObject* tensor) {
    const std::size_t first_place = index_of(tensor).value_or(m_tensors.size());
    m_tensors.push_back(share(tensor));
    const std::optional<Tensor> layout = torch.layout_of(tensor, m_arena);
    if (!layout) {
      m_is_complete = false;
      return;
    }
    append(reinterpret_cast<std::uintptr_t>(torch.tensor_type()), first_place, layout->device,
           layout->dtype, layout->ndim);
    for (i32 axis = 0; axis < layout->ndim; ++axis) {
      append(layout->shape[axis], layout->strides[axis]);
    }
  }

  client::Arena m_arena;
  std::pmr::string m_bytes{m_arena.resource()};
  std::pmr::vector<Ref> m_tensors{m_arena.resource()};
  bool m_is_complete = true;
};

// Makes an output in Python the first time, and then others like it without.
class OutputMaker {
 public:
  explicit OutputMaker(PyObject* factory) : m_factory(share(factory)) {}

  PyObject* factory() const { return m_factory.get(); }

  Ref make() {
    if (Ref quick = m_torch != nullptr ? m_torch->empty(m_layout) : nullptr) {
      return quick;
    }
    // This also raises torch's own out-of-memory exception.
    Ref made = call(m_factory.get());
    const Torch* torch = Torch::of(made.get());
    client::Arena arena;
    const auto layout = torch != nullptr ? torch->layout_of(made.get(), arena) : std::nullopt;
    if (m_torch == nullptr && layout) {
      m_shape.assign(layout->shape, layout->shape + layout->ndim);
      m_strides.assign(layout->strides, layout->strides + layout->ndim);
      m_layout = *layout;
      m_layout.shape = m_shape.data();
      m_layout.strides = m_strides.data();
      m_torch = torch;
    }
    return made;
  }

 private:
  Ref m_factory;
  const Torch* m_torch = nullptr;
  Tensor m_layout{};
  std::vector<i64> m_shape;
  std::vector<i64> m_strides;
};

// It holds no tensor, and serves any call with the signature that it was made for.
class PreparedCall {
 public:
  PreparedCall(PyObject* description, const CallSignature& signature) {
    PyObject* function = nullptr;
    PyObject* arguments = nullptr;
    PyObject* results = nullptr;
    if (PyArg_ParseTuple(description, "OO!O", &function, &PyTuple_Type, &arguments, &results) ==
        0) {
      throw PythonError{};
    }
    m_function = share(function);
    for (Py_ssize_t index = 0; index < PyTuple_Size(arguments); ++index) {
      m_sources.push_back(read_source(PyTuple_GetItem(arguments, index), signature));
    }
    m_gives_list = PyList_Check(results);
    for (Py_ssize_t index = 0; index < (m_gives_list ? PyList_Size(results) : 1); ++index) {
      m_results.push_back(place_of(m_gives_list ? PyList_GetItem(results, index) : results));
    }
  }

  Ref run(const CallSignature& signature) {
    const Ref arguments = own(PyTuple_New(std::ssize(m_sources)));
    for (Py_ssize_t index = 0; Source & source : m_sources) {
      PyTuple_SetItem(arguments.get(), index++, value_of(source, signature).release());
    }
    own(PyObject_Call(m_function.get(), arguments.get(), nullptr));
    const auto result = [&](Py_ssize_t place) {
      return share(place < 0 ? Py_None : PyTuple_GetItem(arguments.get(), place));
    };
    if (!m_gives_list) {
      return result(m_results.front());
    }
    Ref list = own(PyList_New(std::ssize(m_results)));
    for (Py_ssize_t index = 0; const Py_ssize_t place : m_results) {
      PyList_SetItem(list.get(), index++, result(place).release());
    }
    return list;
  }

 private:
  struct Input {
    std::size_t index;
    Ref convert;  // May be null.
  };
  using Source = std::variant<Ref, Input, OutputMaker>;

  static Source read_source(PyObject* argument, const CallSignature& signature) {
    const bool is_converted = PyTuple_CheckExact(argument) && PyTuple_Size(argument) == 2;
    PyObject* given = is_converted ? PyTuple_GetItem(argument, 1) : argument;
    if (const std::optional<std::size_t> index = signature.index_of(given)) {
      return Input{*index, is_converted ? share(PyTuple_GetItem(argument, 0)) : nullptr};
    }
    if (Torch::of(given) != nullptr) {
      fail("a prepared call takes only its caller's tensors");
    }
    return PyCallable_Check(argument) != 0 ? Source(OutputMaker(argument)) : share(argument);
  }

  static Ref value_of(Source& source, const CallSignature& signature) {
    if (const auto* input = std::get_if<Input>(&source)) {
      PyObject* tensor = signature.tensor(input->index);
      return input->convert ? call(input->convert.get(), tensor) : share(tensor);
    }
    auto* maker = std::get_if<OutputMaker>(&source);
    return maker != nullptr ? maker->make() : share(std::get<Ref>(source).get());
  }

  // Among the arguments, or -1 for None.
  Py_ssize_t place_of(PyObject* result) const {
    const auto found = std::ranges::find_if(m_sources, [&](const Source& source) {
      const auto* maker = std::get_if<OutputMaker>(&source);
      return maker != nullptr && maker->factory() == result;
    });
    if (found == m_sources.end() && result != Py_None) {
      fail("a prepared call gives only its own outputs");
    }
    return result == Py_None ? -1 : found - m_sources.begin();
  }

  Ref m_function;
  std::vector<Source> m_sources;
  std::vector<Py_ssize_t> m_results;
  bool m_gives_list = false;
};

struct BytesHash : std::hash<std::string_view> {
  using is_transparent = void;
};

struct CallCache {
  Ref prepare;
  Ref on_refusal;
  // Shared, since another thread may empty this while an op runs.
  std::unordered_map<std::string, std::shared_ptr<PreparedCall>, BytesHash, std::equal_to<>> calls;

  std::shared_ptr<PreparedCall> find(PyObject* arguments, const CallSignature& signature) {
    const auto known = signature.is_complete() ? calls.find(signature.bytes()) : calls.end();
    if (known != calls.end()) {
      return known->second;
    }
    const Ref description = own(PyObject_Call(prepare.get(), arguments, nullptr));
    auto prepared = std::make_shared<PreparedCall>(description.get(), signature);
    if (calls.size() >= k_most_prepared_calls) {
      // Dropping an object may run Python code, which must find the table whole.
      const auto dropped = std::exchange(calls, {});
    }
    if (signature.is_complete()) {
      calls.emplace(signature.bytes(), prepared);
    }
    return prepared;
  }

  void report_refusal() const {
    PyObject* type = nullptr;
    PyObject* error = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    const std::array<Ref, 3> held{Ref(type), Ref(error), Ref(traceback)};
    const Ref raised = call(on_refusal.get(), error);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(raised.get())), raised.get());
  }
};

PyObject* new_call_cache(PyTypeObject* type, PyObject* arguments, PyObject*) {
  return guarded([&] {
    PyObject* prepare = nullptr;
    PyObject* on_refusal = nullptr;
    if (PyArg_ParseTuple(arguments, "OO", &prepare, &on_refusal) == 0) {
      throw PythonError{};
    }
    return Boxed<CallCache>::make(type, {share(prepare), share(on_refusal), {}});
  });
}

PyObject* call_through_cache(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    if (keywords != nullptr && PyDict_Size(keywords) > 0) {
      throw Error(ErrorKind::type, "a prepared call takes no keywords");
    }
    CallCache& cache = Boxed<CallCache>::of(self);
    const CallSignature signature(arguments);
    const std::shared_ptr<PreparedCall> prepared = cache.find(arguments, signature);
    try {
      return prepared->run(signature);
    } catch (const PythonError&) {
      if (PyErr_ExceptionMatches(PyExc_TypeError) != 0 ||
          PyErr_ExceptionMatches(PyExc_ValueError) != 0) {
        cache.report_refusal();
      }
      throw;
    }
  });
}

}  // namespace

Ref make_call_cache_type() {
  PyType_Slot slots[] = {slot(Py_tp_new, new_call_cache),
                         slot(Py_tp_call, call_through_cache),
                         slot(Py_tp_dealloc, Boxed<CallCache>::destroy),
                         {}};
  PyType_Spec spec{"opkiln._native.CallCache", sizeof(Boxed<CallCache>), 0, Py_TPFLAGS_DEFAULT,
                   slots};
  return own(PyType_FromSpec(&spec));
}

}  // namespace opkiln::python
