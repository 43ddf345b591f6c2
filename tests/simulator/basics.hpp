// What every part of the simulator uses.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <fmt/core.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace simulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

// Ends a call of the API with `code`. The text is what cuGetErrorString then gives.
struct Error : std::runtime_error {
  Error(CUresult result, const std::string& reason) : runtime_error(reason), code(result) {}

  CUresult code;
};

template <class... Values>
[[noreturn]] void fail(CUresult code, fmt::string_view format, const Values&... values) {
  throw Error(code, fmt::vformat(format, fmt::make_format_args(values...)));
}

template <class... Values>
void require(bool condition, CUresult code, fmt::string_view format, const Values&... values) {
  if (!condition) [[unlikely]] {
    fail(code, format, values...);
  }
}

struct Dim3 {
  u32 x = 1;
  u32 y = 1;
  u32 z = 1;

  u64 volume() const { return u64{x} * y * z; }
  u32 operator[](u32 axis) const { return axis == 0 ? x : axis == 1 ? y : z; }

  // The coordinates of an element, where x varies fastest.
  Dim3 element(u64 index) const {
    return {static_cast<u32>(index % x), static_cast<u32>(index / x % y),
            static_cast<u32>(index / x / y)};
  }

  std::string text() const { return fmt::format("({}, {}, {})", x, y, z); }
  bool operator==(const Dim3&) const = default;
};

struct Range {
  u64 begin = 0;
  u64 end = 0;

  u64 size() const { return end - begin; }
  bool is_empty() const { return end <= begin; }
  bool holds(u64 at, u64 bytes) const { return at >= begin && at <= end && bytes <= end - at; }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
};

// An atomic access conflicts with the other two kinds, but not with its own.
enum class Access : u8 { read, write, atomic };

inline const char* name_of(Access access) {
  return access == Access::read ? "read" : access == Access::write ? "write" : "atomic access";
}

constexpr u64 round_up(u64 value, u64 step) { return (value + step - 1) / step * step; }

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Fresh memory is full of this word, which is NaN in every float format of 16 bits or more. To read
// it is a fault. So copies and torch's operators need no shadow memory to say what is initialised.
constexpr u32 k_poison = 0xfff7ffe9;

inline void poison(char* aligned, u64 bytes) {
  for (u64 at = 0; at < bytes; at += sizeof k_poison) {
    std::memcpy(aligned + at, &k_poison, sizeof k_poison);
  }
}

}  // namespace simulator
