#include "client/runtime/binding.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#include "base/text.hpp"
#include "client/runtime/scalar.hpp"

namespace opkiln::client {
namespace {

// A parameter, or one item of the list that it takes.
struct Place {
  const Param& param;
  i64 item = -1;
};

bool is_context(const Param& param) { return param.kind == ParamKind::context; }

std::string kind_of(const Argument::Value& value) {
  if (const auto* given = std::get_if<TensorArgument>(&value)) {
    return fmt::format("a {}-dimensional {} tensor on {}", given->tensor.ndim,
                       dtype_name(given->tensor.dtype), device_name(given->tensor.device));
  }
  constexpr std::array k_kinds{"None",   "a bool", "an integer", "a float", "",
                               "a list", "",       "a list",     "a struct"};
  return k_kinds[value.index()];
}

const char* expected_scalar(DType dtype) {
  if (dtype.code == DType::k_bool) {
    return "a bool";
  }
  return dtype.code <= DType::k_uint ? "an integer" : "a number";
}

// A float4 takes float32 data, and a float2 also complex64, which CUDA keeps in one.
bool holds(DType declared, DType given) {
  const bool is_pair = declared.code == DType::k_float && declared.lanes == 2;
  return declared.bits == 0 || given == DType{declared.code, declared.bits, 1} ||
         (is_pair && given == DType{DType::k_complex, static_cast<u8>(2 * declared.bits), 1});
}

class Binder {
 public:
  Binder(const Function& function, Arena& arena)
      : m_function(function),
        m_params(function.params),
        m_arena(arena),
        m_takes_context(std::ranges::any_of(m_params, is_context)) {}

  Binding bind(std::span<Argument> arguments, const Context* context) {
    const std::span<Argument::Value*> given = match(arguments);
    const std::span<u64> slots = m_arena.make<u64>(m_params.size());
    const std::span<void*> values = m_arena.make<void*>(m_params.size());
    for (std::size_t index = 0; index < m_params.size(); ++index) {
      const Param& param = m_params[index];
      values[index] = &slots[index];
      if (is_context(param)) {
        slots[index] = reinterpret_cast<std::uintptr_t>(context);
      } else if (given[index] != nullptr && param.kind == ParamKind::opaque && !param.nullable) {
        values[index] = by_value(param, *given[index]);
      } else if (given[index] != nullptr) {
        slots[index] = convert(param, *given[index]);
      } else if (param.default_value) {
        Argument::Value value = to_value(*param.default_value);
        slots[index] = convert(param, value);
      } else {
        refuse(ErrorKind::type, {param}, "is missing");
      }
    }
    return {values, m_device, m_takes_context};
  }

 private:
  [[noreturn]] void refuse_call(std::string_view reason) const {
    throw Error(ErrorKind::type, fmt::format("{}() {}", m_function.name, reason));
  }

  std::string label(Place place) const {
    const auto position = std::count_if(m_params.data(), &place.param + 1, std::not_fn(is_context));
    const std::string item = place.item < 0 ? "" : fmt::format("[{}]", place.item);
    return place.param.name.empty() ? fmt::format("{}{}", position, item)
                                    : fmt::format("'{}'{}", place.param.name, item);
  }

  [[noreturn]] void refuse(ErrorKind kind, Place place, std::string_view reason) const {
    throw Error(kind, fmt::format("{}() argument {} {}", m_function.name, label(place), reason));
  }

  [[noreturn]] void refuse_kind(Place place, const char* expected,
                                const Argument::Value& value) const {
    if (const auto* refusal = std::get_if<Refusal>(&value)) {
      refuse(refusal->kind, place, refusal->reason);
    }
    refuse(ErrorKind::type, place, fmt::format("must be {}, not {}", expected, kind_of(value)));
  }

  // The value given for each parameter, or null.
  std::span<Argument::Value*> match(std::span<Argument> arguments) {
    const std::span<Argument::Value*> given = m_arena.make<Argument::Value*>(m_params.size());
    std::size_t next = 0;
    for (Argument& argument : arguments) {
      while (next < m_params.size() && is_context(m_params[next])) {
        ++next;
      }
      const std::size_t index = argument.keyword.empty() ? next++ : find(argument.keyword);
      if (index == m_params.size()) {
        refuse_call(fmt::format("takes at most {} arguments, but got {}",
                                std::ranges::count_if(m_params, std::not_fn(is_context)),
                                arguments.size()));
      }
      if (given[index] != nullptr) {
        refuse(ErrorKind::type, {m_params[index]}, "is given twice");
      }
      given[index] = &argument.value;
    }
    return given;
  }

  std::size_t find(std::string_view keyword) const {
    // Python spells a parameter named `in` or `lambda` with a final underscore.
    const std::string_view bare = keyword.substr(0, keyword.size() - keyword.ends_with('_'));
    for (const std::string_view name : {keyword, bare}) {
      for (std::size_t index = 0; index < m_params.size(); ++index) {
        if (m_params[index].name == name && !name.empty() && !is_context(m_params[index])) {
          return index;
        }
      }
    }
    std::vector<std::string> known;
    for (const Param& param : m_params) {
      if (!is_context(param)) {
        known.push_back(label({param}));
      }
    }
    refuse_call(fmt::format("has no argument '{}'; it takes {}", keyword,
                            known.empty() ? "none" : join(known, ", ")));
  }

  u64 convert(const Param& param, Argument::Value& value) {
    if (param.kind == ParamKind::scalar) {
      return scalar(param, value);
    }
    if (param.nullable && std::holds_alternative<std::monostate>(value)) {
      return 0;
    }
    if (param.kind == ParamKind::tensor_list) {
      return reinterpret_cast<std::uintptr_t>(list(param, value));
    }
    Tensor& described = m_arena.make<Tensor>(1)[0] = tensor({param}, value);
    if (param.kind == ParamKind::tensor) {
      return reinterpret_cast<std::uintptr_t>(&described);
    }
    check_pointee(param, described);
    return reinterpret_cast<std::uintptr_t>(described.data);
  }

  u64 scalar(const Param& param, const Argument::Value& value) const {
    // NumPy's scalars, and such things as the step count in a torch optimizer's state.
    std::optional<Argument::Value> element;
    if (const auto* given = std::get_if<TensorArgument>(&value)) {
      const Tensor& source = given->tensor;
      if (source.ndim == 0 && source.data != nullptr &&
          usable_device(source.device).type == Device::k_cpu) {
        element = load_scalar(source.dtype, static_cast<char*>(source.data) + source.byte_offset);
      }
    }
    u64 bytes = 0;
    const Stored stored = store_scalar(element ? *element : value, param.dtype, &bytes);
    if (stored == Stored::wrong_type) {
      refuse_kind({param}, expected_scalar(param.dtype), element ? *element : value);
    }
    if (stored == Stored::out_of_range) {
      refuse(ErrorKind::value, {param},
             fmt::format("is out of range for {} ({})", param.type, dtype_name(param.dtype)));
    }
    return bytes;
  }

  void* by_value(const Param& param, const Argument::Value& value) {
    constexpr std::size_t k_strictest_alignment = 128;
    const auto* given = std::get_if<TensorArgument>(&value);
    std::string_view bytes;
    if (const auto* laid_out = std::get_if<Bytes>(&value)) {
      bytes = laid_out->bytes;
    } else if (given != nullptr && usable_device(given->tensor.device).type == Device::k_cpu) {
      bytes = bytes_of(param, normalised({param}, given->tensor));
    } else {
      refuse_kind(
          {param},
          fmt::format("a ctypes structure or an array on the CPU, for {}", param.type).c_str(),
          value);
    }
    if (bytes.size() != param.size) {
      refuse(ErrorKind::value, {param},
             fmt::format("must have the {} bytes of {}, not {}. Check its fields and their padding",
                         param.size, param.type, bytes.size()));
    }
    return std::memcpy(m_arena.resource()->allocate(param.size, k_strictest_alignment),
                       bytes.data(), bytes.size());
  }

  std::string_view bytes_of(const Param& param, Tensor given) {
    constexpr DType k_complex64{DType::k_complex, 64, 1};
    // Python's own complex numbers are of two doubles.
    if (given.ndim == 0 && given.dtype == DType{DType::k_complex, 128, 1} &&
        param.dtype.bits != 0 && holds(param.dtype, k_complex64)) {
      const std::span<float> parts = m_arena.make<float>(2);
      std::copy_n(static_cast<const double*>(given.data), 2, parts.data());
      given.data = parts.data();
      given.dtype = k_complex64;
    }
    check_elements(param, given);
    return {static_cast<const char*>(given.data),
            static_cast<std::size_t>(given.numel() * given.dtype.bytes())};
  }

  const TensorList* list(const Param& param, Argument::Value& value) {
    if (auto* ready = std::get_if<ReadyList>(&value)) {
      ready->written = param.writable;
      if (ready->tensors.size > 0) {
        note_device({param, 0}, ready->tensors[0].device);
      }
      return &ready->tensors;
    }
    const auto* given = std::get_if<ListArgument>(&value);
    if (given == nullptr && !std::holds_alternative<TensorArgument>(value)) {
      refuse_kind({param}, "a tensor or a list of tensors", value);
    }
    const std::span<Tensor> items = m_arena.make<Tensor>(given != nullptr ? given->size : 1);
    const auto size = static_cast<i64>(items.size());
    if (given == nullptr) {
      items[0] = tensor({param}, value);
    }
    for (i64 item = 0; given != nullptr && item < size; ++item) {
      if (!std::holds_alternative<std::monostate>(given->items[item].value)) {
        items[item] = tensor({param, item}, given->items[item].value);
      }
    }
    return &(m_arena.make<TensorList>(1)[0] = {items.data(), size});
  }

  Tensor tensor(Place place, Argument::Value& value) {
    auto* given = std::get_if<TensorArgument>(&value);
    if (given == nullptr) {
      refuse_kind(place, "a tensor or an array", value);
    }
    if (place.param.writable && given->read_only) {
      refuse(ErrorKind::value, place, "is read-only, but the function writes to it");
    }
    given->written = place.param.writable;
    const Tensor result = normalised(place, given->tensor);
    note_device(place, result.device);
    if (result.device.is_cuda()) {
      check_alignment(place, result, alignment_of(result.dtype));
    }
    return result;
  }

  Tensor normalised(Place place, Tensor result) {
    if (result.ndim < 0 || (result.ndim > 0 && result.shape == nullptr) || result.is_none() ||
        std::any_of(result.shape, result.shape + result.ndim, [](i64 size) { return size < 0; })) {
      refuse(ErrorKind::value, place, "has no valid shape or dtype");
    }
    if (result.data == nullptr && result.numel() != 0) {
      refuse(ErrorKind::value, place, "has elements but no storage");
    }
    if (result.strides == nullptr) {
      const std::span<i64> strides = m_arena.make<i64>(result.ndim);
      i64 stride = 1;
      for (i32 axis = result.ndim - 1; axis >= 0; stride *= result.shape[axis--]) {
        strides[axis] = stride;
      }
      result.strides = strides.data();
    }
    result.data = static_cast<char*>(result.data) + std::exchange(result.byte_offset, 0);
    result.device = usable_device(result.device);
    return result;
  }

  void note_device(Place place, Device device) {
    if (device.type == Device::k_cpu || device == m_device) {
      return;
    }
    if (!device.is_cuda()) {
      refuse(ErrorKind::value, place,
             fmt::format("is on {}, but ops run on the CPU and on CUDA", device_name(device)));
    }
    if (m_first_on_gpu) {
      refuse(ErrorKind::value, place,
             fmt::format("is on {}, but argument {} is on {}; one call uses one GPU",
                         device_name(device), label(*m_first_on_gpu), device_name(m_device)));
    }
    m_first_on_gpu.emplace(place);
    m_device = device;
  }

  // Only the parts of a complex number need be aligned.
  static u64 alignment_of(DType dtype) {
    return dtype.lanes * dtype.bytes() / (dtype.code == DType::k_complex ? 2 : 1);
  }

  void check_alignment(Place place, const Tensor& checked, u64 bytes) const {
    if (bytes > 1 && (reinterpret_cast<std::uintptr_t>(checked.data) & (bytes - 1)) != 0 &&
        checked.numel() != 0) {
      refuse(ErrorKind::value, place,
             fmt::format("is not aligned to {} bytes; pass a copy", bytes));
    }
  }

  void check_elements(const Param& param, const Tensor& given) const {
    if (param.dtype.code != k_struct_code && !holds(param.dtype, given.dtype)) {
      refuse(ErrorKind::type, {param},
             fmt::format("must have dtype {} ({}), not {}",
                         dtype_name({param.dtype.code, param.dtype.bits, 1}), param.type,
                         dtype_name(given.dtype)));
    }
    if (!given.is_contiguous()) {
      refuse(ErrorKind::value, {param}, "must be contiguous, in row-major order");
    }
  }

  void check_pointee(const Param& param, const Tensor& pointee) const {
    check_elements(param, pointee);
    const bool is_host = m_function.kind == FunctionKind::host;
    if (!is_host && !pointee.device.is_cuda()) {
      refuse(ErrorKind::value, {param}, "is on the CPU, but a kernel takes CUDA tensors");
    }
    if (is_host && !m_takes_context && pointee.device.is_cuda()) {
      refuse(
          ErrorKind::value, {param},
          fmt::format("is on {}, but the function runs on the CPU", device_name(pointee.device)));
    }
    const DType element = param.dtype;
    if (element.code == k_struct_code) {
      check_alignment({param}, pointee, element.bits);
      if (pointee.numel() * pointee.dtype.bytes() % element.lanes != 0) {
        refuse(ErrorKind::value, {param},
               fmt::format("must hold whole items of {} bytes, for {}", element.lanes, param.type));
      }
    } else if (element.code == DType::k_complex && !is_host) {
      check_alignment({param}, pointee, element.bytes());
    } else {
      // Vectors of three are aligned as their lanes are, and none needs more than 16 bytes.
      const u64 whole = alignment_of(element);
      check_alignment({param}, pointee, element.lanes == 3 ? whole / 3 : std::min<u64>(whole, 16));
    }
  }

  const Function& m_function;
  std::span<const Param> m_params;
  Arena& m_arena;
  bool m_takes_context;
  Device m_device{Device::k_cpu, 0};
  std::optional<Place> m_first_on_gpu;
};

}  // namespace

Binding bind_arguments(const Function& function, std::span<Argument> arguments,
                       const Context* context, Arena& arena) {
  return Binder(function, arena).bind(arguments, context);
}

}  // namespace opkiln::client
