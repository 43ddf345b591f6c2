#include "client/python/native/torch.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace opkiln::python {
namespace {

const Torch* g_torch = nullptr;

bool has_type(PyObject* object, PyObject* type) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type)) != 0;
}

const i64* copy_sizes(const i64* sizes, i32 count, client::Arena& arena) {
  const std::span<i64> copy = arena.make<i64>(count);
  std::copy_n(sizes, count, copy.data());
  return copy.data();
}

std::span<const i64> read_sizes(const Ref& tuple, client::Arena& arena) {
  const Py_ssize_t count = PyTuple_Size(tuple.get());
  if (count < 0) {
    throw PythonError{};
  }
  const std::span<i64> sizes = arena.make<i64>(count);
  for (Py_ssize_t axis = 0; axis < count; ++axis) {
    sizes[axis] = to_integer(PyTuple_GetItem(tuple.get(), axis));
  }
  return sizes;
}

void* to_pointer(const Ref& address) { return reinterpret_cast<void*>(to_integer(address.get())); }

}  // namespace

Torch::Torch() {
  constexpr const char* k_capsule = "dlpack_exchange_api";
  if (const Ref capsule = helper("EXCHANGE_API");
      PyCapsule_IsValid(capsule.get(), k_capsule) != 0) {
    const auto* table =
        static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.get(), k_capsule));
    m_exchange =
        table->version.major == dlpack::k_major && table->describe != nullptr ? table : nullptr;
  }
  const Ref sample = call(m_tensor_type.get());
  m_libtorch = Libtorch::find(sample.get(), to_pointer(attribute(sample.get(), "_cdata")));
}

const Torch* Torch::of_known(PyObject* object) {
  return g_torch != nullptr && has_type(object, g_torch->m_tensor_type.get()) ? g_torch : nullptr;
}

const Torch* Torch::of(PyObject* object) {
  if (g_torch == nullptr) {
    static PyObject* const name = interned("Tensor");
    PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    const Ref type = module != nullptr ? optional_attribute(module, name) : nullptr;
    if (type && PyType_Check(type.get()) && has_type(object, type.get())) {
      g_torch = new Torch();
    }
  }
  return of_known(object);
}

std::string Torch::explain(PyObject* tensor) const {
  return to_string(call(helper("refusal").get(), tensor).get());
}

bool Torch::is_dtype(PyObject* object) {
  return g_torch != nullptr &&
         reinterpret_cast<PyObject*>(Py_TYPE(object)) == g_torch->m_dtype_type.get();
}

bool Torch::is_plain(PyObject* tensor) const {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return type == m_tensor_type.get() || type == m_parameter_type.get();
}

bool Torch::intercepts_operators(PyObject* tensor) const {
  return !is_plain(tensor) &&
         call(helper("intercepts_operators").get(), Py_TYPE(tensor)).get() == Py_True;
}

std::optional<Tensor> Torch::layout_of(PyObject* tensor, client::Arena& arena) const {
  if (Tensor found{}; m_libtorch && m_libtorch->describe(tensor, found)) {
    return found;
  }
  const std::variant<Tensor, std::string> described = describe(tensor, arena);
  const Tensor* found = std::get_if<Tensor>(&described);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

bool Torch::is_like(PyObject* tensor, const Tensor& expected, void*& data) const {
  const auto agrees = [&](const Tensor& found) {
    bool is_same = found.dtype == expected.dtype && found.ndim == expected.ndim &&
                   client::usable_device(found.device) == expected.device;
    for (i32 axis = 0; is_same && axis < found.ndim; ++axis) {
      is_same = found.shape[axis] == expected.shape[axis] &&
                found.strides[axis] == expected.strides[axis];
    }
    data = static_cast<char*>(found.data) + found.byte_offset;
    return is_same && holds_its_values(tensor, found);
  };
  client::Arena arena;
  const std::optional<Tensor> found = layout_of(tensor, arena);
  return found && agrees(*found);
}

std::variant<Tensor, std::string> Torch::describe(PyObject* tensor, client::Arena& arena) const {
  if (intercepts_operators(tensor)) {
    return explain(tensor);
  }
  std::string cause;
  try {
    const Tensor described =
        m_exchange != nullptr ? read_by_table(tensor, arena) : read_by_methods(tensor, arena);
    if (holds_its_values(tensor, described)) {
      return described;
    }
    cause = "has elements but no storage";
  } catch (const PythonError&) {
    cause = "has no plain storage: " + take_exception_text();
  }
  const std::string reason = explain(tensor);
  return reason.empty() ? cause : reason;
}

bool Torch::is_plain_floats(PyObject* tensor) const {
  if (!is_plain(tensor)) {
    return false;
  }
  client::Arena arena;
  const std::optional<Tensor> found = layout_of(tensor, arena);
  return found &&
         (found->dtype == k_float32 || found->dtype == k_bfloat16 || found->dtype == k_float16 ||
          found->dtype == k_float64) &&
         holds_its_values(tensor, *found);
}

Tensor Torch::read_by_table(PyObject* tensor, client::Arena& arena) const {
  Tensor described{};
  if (m_exchange->describe(tensor, &described) != 0) {
    throw PythonError{};
  }
  // These point into the tensor, which another thread may reshape once the GIL is released.
  described.shape = copy_sizes(described.shape, described.ndim, arena);
  described.strides = copy_sizes(described.strides, described.ndim, arena);
  return described;
}

Tensor Torch::read_by_methods(PyObject* tensor, client::Arena& arena) const {
  static PyObject* const dtype_name = interned("dtype");
  static PyObject* const shape_name = interned("shape");
  static PyObject* const is_cuda_name = interned("is_cuda");
  const Ref dtype = own(PyObject_GetAttr(tensor, dtype_name));
  const auto packed =
      static_cast<u32>(to_integer(own(PyObject_GetItem(m_dtypes.get(), dtype.get())).get()));
  const std::span<const i64> shape = read_sizes(own(PyObject_GetAttr(tensor, shape_name)), arena);
  Device device{Device::k_cpu, 0};
  if (const auto index = static_cast<i32>(to_integer(call(m_get_device.get(), tensor).get()));
      index >= 0) {
    const bool is_cuda = own(PyObject_GetAttr(tensor, is_cuda_name)).get() == Py_True;
    device = {is_cuda ? Device::k_cuda : 0, index};
  }
  return {.data = to_pointer(call(m_data_ptr.get(), tensor)),
          .device = device,
          .ndim = static_cast<i32>(shape.size()),
          .dtype = std::bit_cast<DType>(packed),
          .shape = shape.data(),
          .strides = read_sizes(call(m_stride.get(), tensor), arena).data()};
}

bool Torch::holds_its_values(PyObject* tensor, const Tensor& described) const {
  const Device device = client::usable_device(described.device);
  if ((device.type != Device::k_cpu && !device.is_cuda()) || is_neg(tensor) ||
      (described.dtype.code == DType::k_complex &&
       call(m_is_conj.get(), tensor).get() == Py_True)) {
    return false;
  }
  // A view into storage that was freed, as sharded training does, has its offset as its address.
  constexpr std::intptr_t k_largest_offset = std::intptr_t{1} << 38;
  const auto address = reinterpret_cast<std::intptr_t>(described.data);
  return address > k_largest_offset || described.numel() == 0 ||
         (address != 0 && address != to_integer(call(m_storage_offset.get(), tensor).get()) *
                                         described.dtype.bytes());
}

bool Torch::is_neg(PyObject* tensor) const {
  return m_libtorch ? m_libtorch->is_neg(tensor) : call(m_is_neg.get(), tensor).get() == Py_True;
}

void* Torch::current_stream(Device device) const {
  if (m_exchange == nullptr) {
    return to_pointer(
        call(helper("current_stream").get(), own(PyLong_FromLong(device.index)).get()));
  }
  void* stream = nullptr;
  if (m_exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw PythonError{};
  }
  return stream;
}

void Torch::bump_version(PyObject* tensor) const {
  if (m_libtorch) {
    m_libtorch->bump_version(tensor);
  } else {
    call(helper("bump_version").get(), tensor);
  }
}

// If the table fails, torch.empty tries again, and raises torch's own out-of-memory exception.
std::shared_ptr<void> Torch::allocate(Device device, u64 bytes, GilReleased& gil) const {
  auto size = static_cast<i64>(bytes);
  Tensor prototype{.device = device, .ndim = 1, .dtype = {DType::k_uint, 8, 1}, .shape = &size};
  const auto ignore_error = [](void*, const char*, const char*) {};
  if (dlpack::Managed* made = nullptr;
      m_exchange != nullptr &&
      m_exchange->allocate(&prototype, &made, nullptr, ignore_error) == 0) {
    return {std::shared_ptr<dlpack::Managed>(made, made->deleter), made->tensor.data};
  }
  return gil.with_gil([&]() -> std::shared_ptr<void> {
    try {
      Ref tensor = own(PyObject_CallFunction(helper("empty_bytes").get(), "Li",
                                             static_cast<long long>(size), device.index));
      void* data = to_pointer(call(m_data_ptr.get(), tensor.get()));
      return {std::shared_ptr<PyObject>(std::move(tensor)), data};
    } catch (const PythonError&) {
      fail("torch cannot allocate a workspace of {} bytes", bytes);
    }
  });
}

PyObject* are_plain_floats(PyObject* /*module*/, PyObject* tensors) {
  return guarded([&] {
    const Py_ssize_t count = PyTuple_Size(tensors);
    if (count < 0) {
      throw PythonError{};
    }
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyObject* item = PyTuple_GetItem(tensors, index);
      if (item == Py_None) {
        continue;
      }
      if (const Torch* torch = Torch::of(item); torch == nullptr || !torch->is_plain_floats(item)) {
        return share(Py_False);
      }
    }
    return share(Py_True);
  });
}

}  // namespace opkiln::python
