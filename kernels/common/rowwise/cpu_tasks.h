// Spreads rows over the CPU's threads, and gives them memory to work in.
#pragma once

#include "cpu_lanes.h"

namespace opkiln::rowwise::cpu {

// Fewer elements than this are not worth waking a thread for.
constexpr i64 k_task_elements = 32768;

template <class Real>
constexpr Type k_type_of = sizeof(Real) == sizeof(double) ? Type::float64 : Type::float32;

inline void* element(const Array& array, i64 index) {
  return static_cast<char*>(array.data) + index * size_of(array.type);
}

// Rows of Reals in the call's workspace, each on cache lines of its own.
template <class Real>
class Buffers {
 public:
  Buffers(const Context& context, i64 count, i64 width)
      : m_width(width),
        m_stride(ceil_div(width, k_line) * k_line),
        m_data(static_cast<Real*>(context.workspace(count * m_stride * sizeof(Real)))) {}

  explicit operator bool() const { return m_data != nullptr; }
  Real* operator[](i64 index) const { return m_data + index * m_stride; }

  Real* fill(i64 index, Real value) const {
    Real* const buffer = (*this)[index];
    for_each_lanes<Real>(0, m_stride, [&](auto lanes) { lanes.store(buffer, value); });
    return buffer;
  }

  Real* widen(i64 index, const Array& array, i64 start) const {
    read(array, start, m_width, (*this)[index]);
    return (*this)[index];
  }

  // For use beside rows of `row_type`.
  __attribute__((noinline)) Real* parameter(i64 index, const Array& array, i64 start, Real absent,
                                            Real offset, Type row_type) const {
    Real* const buffer = array.data == nullptr ? fill(index, absent) : widen(index, array, start);
    for (i64 column = 0; offset != 0 && column < m_width; ++column) {
      buffer[column] += offset;
    }
    if (row_type == Type::bfloat16) {
      reorder(buffer, m_width, false);
    }
    return buffer;
  }

 private:
  static constexpr i64 k_line = 32;

  i64 m_width;
  i64 m_stride;
  Real* m_data;
};

// Returns pick(T{}) for the T that is `type`: Real itself, or for float a 16-bit type.
template <class Real, class Pick>
auto specialise(Type type, const Pick& pick) {
  if constexpr (k_type_of<Real> == Type::float32) {
    if (type != Type::float32) {
      return type == Type::float16 ? pick(half{}) : pick(UnorderedBfloat16{});
    }
  }
  return pick(Real{});
}

// Calls body(row, thread) for each row.
template <class Body>
void for_each_row(const Context& context, i64 rows, i64 width, const Body& body) {
  const i64 task_rows = larger(ceil_div(k_task_elements, width), rows / (16L * context.threads));
  context.parallel_for(ceil_div(rows, task_rows), [&](i64 task, i32 thread) {
    for (i64 row = task * task_rows; row < smaller((task + 1) * task_rows, rows); ++row) {
      body(row, thread);
    }
    finish_streaming();
  });
}

// Whether an output is too large to stay in the cache, and aligned for Lanes::output to bypass it.
inline bool is_streamed(const Array& output, i64 rows, i64 width) {
  constexpr i64 k_least_bytes = 16 << 20;
  const i64 row_bytes = width * size_of(output.type);
  return k_can_stream && output.type != Type::float64 && rows * row_bytes >= k_least_bytes &&
         (reinterpret_cast<u64>(output.data) | row_bytes) % 64 == 0;
}

}  // namespace opkiln::rowwise::cpu
