#include "client/python/native/invocation.hpp"

#include <algorithm>
#include <cmath>

#include "client/python/native/streams.hpp"

namespace opkiln::python {
namespace {

using client::Argument;

client::Integer read_integer(PyObject* number) {
  int overflow = 0;
  const long long small = PyLong_AsLongLongAndOverflow(number, &overflow);
  if (overflow == 0) {
    return {static_cast<long double>(small)};
  }
  const unsigned long long large = PyLong_AsUnsignedLongLong(number);
  if (PyErr_Occurred() == nullptr) {
    return {static_cast<long double>(large)};
  }
  PyErr_Clear();
  const double rounded = PyLong_AsDouble(number);
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    return {INFINITY};
  }
  // Just below the lowest int64, rounding would bring it back into range.
  return {std::nextafter(static_cast<long double>(rounded), 2.0L * rounded)};
}

}  // namespace

Invocation::Invocation(PyObject* positional, PyObject* keywords, std::optional<void*> stream)
    : m_stream(stream) {
  const Py_ssize_t count = PyTuple_Size(positional);
  m_arguments = m_arena.make<Argument>(count + (keywords != nullptr ? PyDict_Size(keywords) : 0));
  for (Py_ssize_t index = 0; index < count; ++index) {
    convert(PyTuple_GetItem(positional, index), m_arguments[index].value, false);
  }
  Py_ssize_t position = 0;
  for (Argument& argument : m_arguments.subspan(count)) {
    PyObject* name = nullptr;
    PyObject* object = nullptr;
    if (PyDict_Next(keywords, &position, &name, &object) != 0) {
      argument.keyword = view_bytes(keep(own(PyUnicode_AsUTF8String(name))));
      convert(keep(share(object)), argument.value, false);
    }
  }
  // Last, since they must be told the stream, which any torch tensor may have decided.
  export_producers(!stream);
}

// DLPack orders a producer's earlier work before ours, but not ours before its later work.
void Invocation::export_producers(bool chooses_stream) {
  for (const Source& producer : m_producers) {
    const std::optional<void*> theirs =
        chooses_stream ? stream_of_array(producer.object) : m_stream;
    m_stream = m_stream ? m_stream : theirs;
    *producer.value = adopt(export_dlpack(producer.object, m_stream.value_or(nullptr)));
    const auto* given = std::get_if<client::TensorArgument>(producer.value);
    if (given == nullptr || !client::usable_device(given->tensor.device).is_cuda()) {
      continue;
    }
    m_stream = m_stream.value_or(nullptr);
    if (!theirs) {
      m_has_unknown_stream = true;
    } else if (theirs != m_stream && std::ranges::count(m_other_streams, *theirs) == 0) {
      m_other_streams.push_back(*theirs);
    }
  }
}

Invocation& Invocation::with_current_stream_by_default() {
  if (!m_stream) {
    m_stream = current_library_stream();
  }
  return *this;
}

void Invocation::convert(PyObject* object, Argument::Value& value, bool in_list) {
  if (object == Py_None) {
    value = std::monostate{};
  } else if (PyBool_Check(object)) {
    value = object == Py_True;
  } else if (PyFloat_CheckExact(object)) {
    value = PyFloat_AsDouble(object);
  } else if (const Torch* known = Torch::of_known(object)) {
    convert_tensor(*known, object, value);
  } else if (PyLong_Check(object)) {
    value = read_integer(object);
  } else if (PyList_Check(object) || PyTuple_Check(object)) {
    value = in_list ? client::ListArgument{} : convert_list(object);
  } else if (const Column* column = Column::of(object)) {
    convert_column(*column, object, value);
  } else if (Exported array = export_numpy(object, m_arena); array.capsule) {
    const bool is_numeric = std::holds_alternative<client::TensorArgument>(array.tensor_or_reason);
    Ref record = is_numeric ? nullptr : export_struct(object);
    value = record ? client::Bytes{view_bytes(keep(std::move(record)))} : adopt(std::move(array));
  } else if (const Torch* torch = Torch::of(object)) {
    convert_tensor(*torch, object, value);
  } else if (speaks_dlpack(object)) {
    m_producers.push_back({object, &value});
  } else if (PyFloat_Check(object)) {
    value = PyFloat_AsDouble(object);
  } else if (PyComplex_Check(object)) {
    const std::span<double> parts = m_arena.make<double>(2);
    parts[0] = PyComplex_RealAsDouble(object);
    parts[1] = PyComplex_ImagAsDouble(object);
    value = client::TensorArgument{
        {.data = parts.data(), .device = {Device::k_cpu, 0}, .dtype = {DType::k_complex, 128, 1}},
        true};
  } else if (Ref bytes = export_struct(object)) {
    value = client::Bytes{view_bytes(keep(std::move(bytes)))};
  } else {
    value = refusal(ErrorKind::type,
                    fmt::format("cannot be of type {}; ops take numbers, None, tensors, arrays, "
                                "lists of them, and ctypes structures",
                                type_name(object)));
  }
}

client::ListArgument Invocation::convert_list(PyObject* sequence) {
  // A snapshot, since another thread may empty the list while the op runs.
  PyObject* objects = keep(own(PySequence_Tuple(sequence)));
  const std::span<Argument> items = m_arena.make<Argument>(PyTuple_Size(objects));
  for (std::size_t index = 0; index < items.size(); ++index) {
    convert(PyTuple_GetItem(objects, static_cast<Py_ssize_t>(index)), items[index].value, true);
  }
  return {items.data(), items.size()};
}

void Invocation::convert_tensor(const Torch& torch, PyObject* tensor, Argument::Value& value) {
  const std::variant<Tensor, std::string> described = torch.describe(tensor, m_arena);
  const Tensor* usable = std::get_if<Tensor>(&described);
  if (usable == nullptr) {
    value = refusal(ErrorKind::value, std::get<std::string>(described));
    return;
  }
  value = client::TensorArgument{*usable};
  m_torch_tensors.push_back({tensor, &value});
  note_torch(torch, usable->device);
}

void Invocation::convert_column(const Column& column, PyObject* object, Argument::Value& value) {
  value = client::ReadyList{{column.tensors.data(), std::ssize(column.tensors)}};
  m_columns.push_back({object, &value});
  note_torch(*Torch::of_known(column.objects.front().get()), column.tensors.front().device);
}

void Invocation::note_torch(const Torch& torch, Device device) {
  m_torch = &torch;
  if (device.is_cuda()) {
    m_torch_is_on_gpu = true;
    if (!m_stream) {
      m_stream = torch.current_stream(device);
    }
  }
}

Argument::Value Invocation::adopt(Exported exported) {
  keep(std::move(exported.capsule));
  if (const auto* reason = std::get_if<std::string>(&exported.tensor_or_reason)) {
    return refusal(ErrorKind::type, *reason);
  }
  return std::get<client::TensorArgument>(exported.tensor_or_reason);
}

client::Refusal Invocation::refusal(ErrorKind kind, std::string_view reason) {
  const std::span<char> copy = m_arena.make<char>(reason.size());
  std::ranges::copy(reason, copy.begin());
  return {kind, {copy.data(), copy.size()}};
}

PyObject* Invocation::keep(Ref object) { return m_kept.emplace_back(std::move(object)).get(); }

client::Framework Invocation::framework(GilReleased& gil) {
  client::Framework result{.stream = m_stream.value_or(nullptr),
                           .requester = gil.requester(),
                           .followers = {m_other_streams, m_has_unknown_stream}};
  if (m_torch_is_on_gpu) {
    result.allocate = [this, &gil](Device device, u64 bytes) {
      return m_workspaces.emplace_back(m_torch->allocate(device, bytes, gil)).get();
    };
  }
  return result;
}

void Invocation::bump_versions() const {
  for (const Source& source : m_torch_tensors) {
    if (std::get<client::TensorArgument>(*source.value).written) {
      m_torch->bump_version(source.object);
    }
  }
  for (const Source& source : m_columns) {
    if (std::get<client::ReadyList>(*source.value).written) {
      for (const Ref& tensor : Column::of(source.object)->objects) {
        m_torch->bump_version(tensor.get());
      }
    }
  }
}

}  // namespace opkiln::python
