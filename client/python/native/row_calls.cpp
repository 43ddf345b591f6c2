#include "client/python/native/row_calls.hpp"

#include <optional>

#include "client/python/native/torch.hpp"

namespace opkiln::python {
namespace {

enum RowArgument : Py_ssize_t { k_rules, k_get_function, k_shape, k_input, k_rest };
enum RowRule : Py_ssize_t { k_plain_types, k_quiet_answers, k_is_grad_enabled, k_empty_like };

PyObject* item_at(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple, index);
  if (item == nullptr) {
    throw PythonError{};
  }
  return item;
}

std::optional<Tensor> plain_floats(PyObject* object, client::Arena& arena) {
  const Torch* torch = Torch::of(object);
  if (torch == nullptr) {
    return std::nullopt;
  }
  const std::variant<Tensor, std::string> described = torch->describe(object, arena);
  const Tensor* tensor = std::get_if<Tensor>(&described);
  if (tensor != nullptr && (tensor->dtype == k_float32 || tensor->dtype == k_bfloat16 ||
                            tensor->dtype == k_float16 || tensor->dtype == k_float64)) {
    return *tensor;
  }
  return std::nullopt;
}

bool has_one_of_types(PyObject* object, PyObject* types) {
  for (Py_ssize_t index = 0, count = PyTuple_Size(types); index < count; ++index) {
    if (item_at(types, index) == reinterpret_cast<PyObject*>(Py_TYPE(object))) {
      return true;
    }
  }
  return false;
}

// Takes pairs of a function and the answer that it must give.
bool all_answer_quietly(PyObject* pairs) {
  for (Py_ssize_t index = 0, count = PyTuple_Size(pairs); index < count; ++index) {
    PyObject* pair = item_at(pairs, index);
    const int same =
        PyObject_RichCompareBool(call(item_at(pair, 0)).get(), item_at(pair, 1), Py_EQ);
    if (same < 0) {
      throw PythonError{};
    }
    if (same == 0) {
      return false;
    }
  }
  return true;
}

bool requires_grad(PyObject* tensor) {
  static PyObject* const name = interned("requires_grad");
  return own(PyObject_GetAttr(tensor, name)).get() == Py_True;
}

bool is_size(PyObject* number, i64 size) {
  int overflow = 0;
  return PyLong_CheckExact(number) && PyLong_AsLongLongAndOverflow(number, &overflow) == size;
}

// How many of the tensor's last dimensions `shape` names, or 0 if it does not.
Py_ssize_t row_dimensions(const Tensor& tensor, PyObject* shape) {
  if (!PyTuple_Check(shape) && !PyList_Check(shape)) {
    return tensor.ndim > 0 && is_size(shape, tensor.shape[tensor.ndim - 1]) ? 1 : 0;
  }
  const Ref sizes = PyTuple_Check(shape) ? share(shape) : own(PyList_AsTuple(shape));
  const Py_ssize_t dims = PyTuple_Size(sizes.get());
  for (Py_ssize_t axis = 0; axis < dims; ++axis) {
    if (dims > tensor.ndim ||
        !is_size(item_at(sizes.get(), axis), tensor.shape[tensor.ndim - dims + axis])) {
      return 0;
    }
  }
  return dims;
}

// The dimensions of a row if the call may go ahead, else 0. Of the tensors after x, only the type
// is checked here, since the op itself refuses one that it cannot read.
Py_ssize_t admit_row_call(PyObject* arguments) {
  PyObject* rules = item_at(arguments, k_rules);
  if (!all_answer_quietly(item_at(rules, k_quiet_answers))) {
    return 0;
  }
  PyObject* plain_types = item_at(rules, k_plain_types);
  const bool grad_enabled = call(item_at(rules, k_is_grad_enabled)).get() == Py_True;
  for (Py_ssize_t index = k_input, count = PyTuple_Size(arguments); index < count; ++index) {
    PyObject* argument = item_at(arguments, index);
    if (argument != Py_None && !PyFloat_CheckExact(argument) &&
        (!has_one_of_types(argument, plain_types) || (grad_enabled && requires_grad(argument)))) {
      return 0;
    }
  }
  client::Arena arena;
  const std::optional<Tensor> x = plain_floats(item_at(arguments, k_input), arena);
  return x && x->is_contiguous() ? row_dimensions(*x, item_at(arguments, k_shape)) : 0;
}

Ref run_row_call(PyObject* arguments, Py_ssize_t dims) {
  PyObject* x = item_at(arguments, k_input);
  Ref y = call(item_at(item_at(arguments, k_rules), k_empty_like), x);
  const Py_ssize_t count = PyTuple_Size(arguments);
  const Ref passed = own(PyTuple_New(count - k_rest + 3));
  Py_ssize_t filled = 0;
  const auto pass = [&](Ref value) { PyTuple_SetItem(passed.get(), filled++, value.release()); };
  pass(share(x));
  pass(share(y.get()));
  for (Py_ssize_t index = k_rest; index < count; ++index) {
    pass(share(item_at(arguments, index)));
  }
  pass(own(PyLong_FromSsize_t(dims)));

  const Ref function = call(item_at(arguments, k_get_function));
  if (const Ref result{PyObject_Call(function.get(), passed.get(), nullptr)}) {
    return y;
  }
  // With these two, an op refuses its arguments before it writes.
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0 &&
      PyErr_ExceptionMatches(PyExc_ValueError) == 0) {
    throw PythonError{};
  }
  PyErr_Clear();
  return share(Py_None);
}

}  // namespace

PyObject* are_plain_floats(PyObject* /*module*/, PyObject* tensors) {
  return guarded([&] {
    const Py_ssize_t count = PyTuple_Size(tensors);
    if (count < 0) {
      throw PythonError{};
    }
    client::Arena arena;
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyObject* object = item_at(tensors, index);
      if (object != Py_None && !plain_floats(object, arena)) {
        return share(Py_False);
      }
    }
    return share(Py_True);
  });
}

PyObject* try_row_call(PyObject* /*module*/, PyObject* arguments) {
  return guarded([&] {
    const Py_ssize_t dims = admit_row_call(arguments);
    return dims > 0 ? run_row_call(arguments, dims) : share(Py_None);
  });
}

}  // namespace opkiln::python
