// What a caller passes, in a form that is the same for every language.
#pragma once

#include <opkiln/op.h>

#include <array>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "base/error.hpp"
#include "client/protocol/signature.hpp"

namespace opkiln::client {

// Holds every 64-bit integer exactly, and a larger one well enough to refuse or round it.
struct Integer {
  long double value;
};

// As DLPack allows it: strides may be null and byte_offset may be set.
struct TensorArgument {
  Tensor tensor{};
  bool read_only = false;
  bool written = false;  // Set when it is bound to a parameter that writes.
};

// A value that suits no parameter. Only the binder knows the name to report it under.
struct Refusal {
  ErrorKind kind;
  std::string_view reason;  // Continues "f() argument 'x' ".
};

struct Argument;

struct ListArgument {
  Argument* items;
  std::size_t size;
};

// Writable tensors of one device that are already as an op takes them, and so need no checks.
struct ReadyList {
  TensorList tensors{};
  bool written = false;  // As in TensorArgument.
};

// A struct, as the caller has laid it out.
struct Bytes {
  std::string_view bytes;
};

struct Argument {
  using Value = std::variant<std::monostate, bool, Integer, double, TensorArgument, ListArgument,
                             Refusal, ReadyList, Bytes>;

  Value value;
  std::string_view keyword;  // Empty for a positional argument.
};

// Memory for one call, which for most calls is all on the stack.
class Arena {
 public:
  Arena() : m_resource(m_first_block.data(), m_first_block.size()) {}

  // Nothing made here is destroyed.
  template <class T>
  std::span<T> make(std::size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    T* items = std::pmr::polymorphic_allocator<T>(&m_resource).allocate(count);
    for (std::size_t index = 0; index < count; ++index) {
      new (items + index) T();
    }
    return {items, count};
  }

  std::pmr::memory_resource* resource() { return &m_resource; }

 private:
  std::array<std::byte, 4096> m_first_block;
  std::pmr::monotonic_buffer_resource m_resource;
};

Argument::Value to_value(const Constant& constant);

// "float32", as NumPy and torch spell it.
std::string dtype_name(DType dtype);

// "cpu" or "cuda:1".
std::string device_name(Device device);

// Pinned memory is the CPU's and managed memory is the GPU's. Other devices stay as they are.
inline Device usable_device(Device device) {
  constexpr i32 k_pinned = 3;
  constexpr i32 k_managed = 13;
  if (device.type == Device::k_cpu || device.type == k_pinned) {
    return {Device::k_cpu, 0};
  }
  return device.type == k_managed ? Device{Device::k_cuda, device.index} : device;
}

}  // namespace opkiln::client
