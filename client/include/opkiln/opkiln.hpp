// opkiln for C++17, over the C interface.
#pragma once

#include <opkiln/op.h>
#include <opkiln/opkiln.h>

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace opkiln {

class Error : public std::runtime_error {
 public:
  Error(opkiln_status status, const char* message)
      : std::runtime_error(message), m_status(status) {}

  opkiln_status status() const { return m_status; }

 private:
  opkiln_status m_status;
};

namespace detail {

inline void check(opkiln_status status) {
  if (status != OPKILN_OK) {
    throw Error(status, opkiln_last_error());
  }
}

template <class T>
constexpr opkiln_dtype dtype_of() {
  static_assert(std::is_arithmetic_v<T> || std::is_same_v<T, half> || std::is_same_v<T, bfloat16>,
                "no dtype has this element type");
  const u8 code = std::is_same_v<T, bool>       ? OPKILN_BOOL
                  : std::is_same_v<T, bfloat16> ? OPKILN_BFLOAT
                  : !std::is_integral_v<T>      ? OPKILN_FLOAT
                  : std::is_signed_v<T>         ? OPKILN_INT
                                                : OPKILN_UINT;
  return {code, 8 * sizeof(T), 1};
}

inline std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers(strings.size() + 1);
  for (std::size_t index = 0; index < strings.size(); ++index) {
    pointers[index] = strings[index].c_str();
  }
  return pointers;
}

}  // namespace detail

// A number, nullptr, a tensor or a list. It does not own a tensor's data.
class Arg {
 public:
  Arg(std::nullptr_t) {}
  Arg(const opkiln_value& value) : m_value(value) {}

  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Arg(T number) {
    if constexpr (std::is_floating_point_v<T>) {
      m_value.kind = OPKILN_REAL;
      m_value.as.real = number;
    } else {
      m_value.kind = std::is_signed_v<T> ? OPKILN_INTEGER : OPKILN_UNSIGNED;
      m_value.as.integer = static_cast<i64>(number);
    }
  }

  template <class T>
  Arg(std::vector<T>& elements)
      : Arg(tensor(elements.data(), {static_cast<i64>(elements.size())})) {}

  template <class T>
  Arg(const std::vector<T>& elements)
      : Arg(tensor(elements.data(), {static_cast<i64>(elements.size())})) {}

  // Contiguous data, which is read-only if T is const.
  template <class T>
  static Arg tensor(T* data, std::vector<i64> shape, Device device = {Device::k_cpu, 0}) {
    using Element = std::remove_const_t<T>;
    const auto sizes = std::make_shared<std::vector<i64>>(std::move(shape));
    Arg made(nullptr);
    made.m_owned = sizes;
    made.m_value.kind = std::is_const_v<T> ? OPKILN_CONST_TENSOR : OPKILN_TENSOR;
    made.m_value.as.tensor = {
        const_cast<Element*>(data),  device.type,   device.index, static_cast<i32>(sizes->size()),
        detail::dtype_of<Element>(), sizes->data(), nullptr,      0};
    return made;
  }

  static Arg list(const std::vector<Arg>& items) {
    const auto owned = std::make_shared<std::pair<std::vector<Arg>, std::vector<opkiln_value>>>();
    owned->first = items;
    for (const Arg& item : items) {
      owned->second.push_back(item.value());
    }
    Arg made(nullptr);
    made.m_owned = owned;
    made.m_value.kind = OPKILN_LIST;
    made.m_value.as.list = {owned->second.data(), items.size()};
    return made;
  }

  // A keyword argument. `name` must outlive it.
  static Arg named(const char* name, Arg argument) {
    argument.m_value.name = name;
    return argument;
  }

  const opkiln_value& value() const { return m_value; }

 private:
  opkiln_value m_value{};
  std::shared_ptr<void> m_owned;
};

struct LoadOptions {
  std::optional<std::string> source;
  std::map<std::string, std::string> defines;
  std::vector<std::string> include_dirs;
  std::vector<std::string> flags;
};

// Copies share the loaded op. Failures throw Error.
class Op {
 public:
  explicit Op(const std::string& op, const LoadOptions& options = {}) {
    std::vector<std::string> definitions;
    for (const auto& [name, value] : options.defines) {
      definitions.push_back(name + "=" + value);
    }
    const auto defines = detail::c_strings(definitions);
    const auto include_dirs = detail::c_strings(options.include_dirs);
    const auto flags = detail::c_strings(options.flags);
    const opkiln_load_options plain{sizeof plain,
                                    options.source ? options.source->c_str() : nullptr,
                                    defines.data(), include_dirs.data(), flags.data()};
    opkiln_op* loaded = nullptr;
    detail::check(opkiln_load(op.c_str(), &plain, &loaded));
    m_op.reset(loaded, opkiln_release);
  }

  // The same op, with its kernels going to this CUstream.
  Op on_stream(void* stream) const {
    Op moved = *this;
    moved.m_stream = stream;
    return moved;
  }

  template <class Result = void, class... Arguments>
  Result call(const char* function, Arguments&&... arguments) const {
    opkiln_value result{};
    with_values(
        [&](const opkiln_value* values) {
          return opkiln_call(m_op.get(), function, values, sizeof...(arguments), m_stream, &result);
        },
        Arg(arguments)...);
    if constexpr (!std::is_void_v<Result>) {
      if (result.kind == OPKILN_NONE) {
        throw Error(OPKILN_TYPE_ERROR, (std::string(function) + "() returns nothing").c_str());
      }
      return result.kind == OPKILN_REAL      ? static_cast<Result>(result.as.real)
             : result.kind == OPKILN_INTEGER ? static_cast<Result>(result.as.integer)
                                             : static_cast<Result>(result.as.unsigned_integer);
    }
  }

  template <class... Arguments>
  void launch(const char* kernel, const LaunchShape& shape, Arguments&&... arguments) const {
    const opkiln_launch_shape plain{{shape.grid.x, shape.grid.y, shape.grid.z},
                                    {shape.block.x, shape.block.y, shape.block.z},
                                    shape.shared_bytes};
    with_values(
        [&](const opkiln_value* values) {
          return opkiln_launch(m_op.get(), kernel, &plain, values, sizeof...(arguments), m_stream);
        },
        Arg(arguments)...);
  }

 private:
  template <class Action, class... Args>
  static void with_values(const Action& action, const Args&... arguments) {
    const opkiln_value values[] = {arguments.value()..., opkiln_value{}};
    detail::check(action(values));
  }

  std::shared_ptr<opkiln_op> m_op;
  void* m_stream = nullptr;
};

}  // namespace opkiln
