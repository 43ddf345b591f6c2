// Spreads rows over the CPU's threads. Where a call's activations share a type, rows are used where
// they lie; otherwise each passes through a buffer of Reals.
#pragma once

#include "cpu_rows.h"

namespace opkiln::norm::cpu {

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
  Real* parameter(i64 index, const Array& array, Real absent, Type row_type) const {
    Real* const buffer = array.data == nullptr ? fill(index, absent) : widen(index, array, 0);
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

// Statistics are float32 or float64.
template <class Real>
Real read_statistic(const Array& array, i64 row) {
  return plain_nan<Real>(array.type == Type::float32 ? static_cast<const float*>(array.data)[row]
                                                     : static_cast<const Real*>(array.data)[row]);
}

template <class Real>
void write_statistic(const Array& array, i64 row, Real value) {
  if (array.data == nullptr) {
    return;
  }
  if (array.type == Type::float32) {
    static_cast<float*>(array.data)[row] = static_cast<float>(value);
  } else {
    static_cast<Real*>(array.data)[row] = value;
  }
}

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

template <class Real>
bool is_usable(Type type) {
  return k_type_of<Real> == Type::float32 || type == Type::float64;
}

template <bool Centered, class Real>
void forward(const Context& context, const Forward& call) {
  const bool direct = call.x.type == call.y.type && is_usable<Real>(call.x.type);
  const Type row_type = direct ? call.x.type : k_type_of<Real>;
  const auto run_row = specialise<Real>(
      row_type, [](auto type) { return &forward_row<Centered, Real, decltype(type)>; });
  const Buffers<Real> buffers(context, 2 + (direct ? 0 : context.threads), call.width);
  if (!buffers) {
    return;
  }
  const Real* const weight = buffers.parameter(0, call.weight, 1, row_type);
  const Real* const bias = Centered ? buffers.parameter(1, call.bias, 0, row_type) : nullptr;

  const i64 task_rows =
      larger(ceil_div(k_task_elements, call.width), call.rows / (16L * context.threads));
  context.parallel_for(ceil_div(call.rows, task_rows), [&](i64 task, i32 thread) {
    for (i64 row = task * task_rows; row < smaller((task + 1) * task_rows, call.rows); ++row) {
      const i64 start = row * call.width;
      Real* const staged = direct ? nullptr : buffers.widen(2 + thread, call.x, start);
      const Statistics<Real> statistics = run_row({direct ? element(call.x, start) : staged,
                                                   direct ? element(call.y, start) : staged, weight,
                                                   bias, call.width, static_cast<Real>(call.eps)});
      if (!direct) {
        write(call.y, start, call.width, staged);
      }
      write_statistic(call.mean, row, statistics.mean);
      write_statistic(call.rstd, row, statistics.rstd);
    }
  });
}

// Each part of the rows has its own sums for the parameters' gradients. The parts depend on the
// shape alone, so the result is the same for any number of threads.
template <bool Centered, class Real>
class BackwardPass {
 public:
  BackwardPass(const Context& context, const Backward& call)
      : m_context(context),
        m_call(call),
        m_direct(!call.from_output && call.dy.type == call.saved.type &&
                 call.dy.type == call.dx.type && is_usable<Real>(call.dy.type)),
        m_part_rows(rows_per_part(call.rows, call.width)),
        m_parts(larger(1, ceil_div(call.rows, m_part_rows))),
        m_first_sums(k_first_staged + (m_direct ? 0 : 2L * context.threads)),
        m_buffers(context, m_first_sums + (has_column_sums(call) ? m_parts * k_kinds : 0),
                  call.width) {}

  void run() const {
    if (!m_buffers) {
      return;
    }
    prepare_parameters();
    m_context.parallel_for(m_parts, [&](i64 part, i32 thread) { run_part(part, thread); });
    if (has_column_sums(m_call)) {
      const i64 task_columns = larger(k_task_elements / m_parts / 256, 1) * 256;
      m_context.parallel_for(ceil_div(m_call.width, task_columns), [&](i64 task, i32 /*thread*/) {
        const i64 begin = task * task_columns;
        const i64 end = smaller(begin + task_columns, m_call.width);
        add_parts(m_call.dweight, 0, begin, end);
        add_parts(m_call.dbias, 1, begin, end);
      });
    }
  }

 private:
  static constexpr i64 k_kinds = Centered ? 2 : 1;
  enum Buffer : i64 { k_weight, k_bias, k_inverse_weight, k_first_staged };

  // Enough parts to balance many threads, but with enough rows that adding them up costs little.
  static i64 rows_per_part(i64 rows, i64 width) {
    const i64 preferred = larger(16, smaller(rows / 32, 128));
    return larger(larger(preferred, ceil_div(rows, 256)), ceil_div(k_task_elements, width));
  }

  Type row_type() const { return m_direct ? m_call.dy.type : k_type_of<Real>; }
  i64 sums_index(i64 part, i64 kind) const { return m_first_sums + part * k_kinds + kind; }

  void prepare_parameters() const {
    const Real* const weight = m_buffers.parameter(k_weight, m_call.weight, 1, row_type());
    if (m_call.from_output) {
      m_buffers.parameter(k_bias, m_call.bias, 0, row_type());
      for_each_lanes<Real>(0, m_call.width, [&](auto lanes) {
        const auto values = lanes.load(weight);
        const auto tiny = __builtin_elementwise_abs(values) < Real{k_min_invertible_weight};
        lanes.store(m_buffers[k_inverse_weight], tiny ? Real{0} : 1 / values);
      });
    }
  }

  void run_part(i64 part, i32 thread) const {
    const auto run_row = specialise<Real>(
        row_type(), [](auto type) { return &backward_row<Centered, Real, decltype(type)>; });
    BackwardRow<Real> work{};
    work.weight = m_buffers[k_weight];
    work.width = m_call.width;
    work.recentre = !m_call.from_output;
    if (has_column_sums(m_call)) {
      work.dweight = m_buffers.fill(sums_index(part, 0), 0);
      work.dbias = Centered ? m_buffers.fill(sums_index(part, 1), 0) : nullptr;
    }
    for (i64 row = part * m_part_rows; row < smaller((part + 1) * m_part_rows, m_call.rows);
         ++row) {
      const i64 start = row * m_call.width;
      work.rstd = read_statistic<Real>(m_call.rstd, row);
      work.mean = Centered && !m_call.from_output ? read_statistic<Real>(m_call.mean, row) : 0;
      work.scale = m_call.from_output ? 1 : work.rstd;
      if (m_direct) {
        work.dy = element(m_call.dy, start);
        work.x = element(m_call.saved, start);
        work.dx = element(m_call.dx, start);
        run_row(work);
      } else {
        Real* const gradient = m_buffers.widen(k_first_staged + 2L * thread, m_call.dy, start);
        work.dy = work.dx = gradient;
        work.x = stage_saved(k_first_staged + 2L * thread + 1, start);
        run_row(work);
        write(m_call.dx, start, m_call.width, gradient);
      }
    }
  }

  const Real* stage_saved(i64 buffer, i64 start) const {
    Real* const saved = m_buffers.widen(buffer, m_call.saved, start);
    if (m_call.from_output) {
      const Real* const bias = m_buffers[k_bias];
      const Real* const inverse_weight = m_buffers[k_inverse_weight];
      for_each_lanes<Real>(0, m_call.width, [&](auto lanes) {
        lanes.store(saved, (lanes.load(saved) - lanes.load(bias)) * lanes.load(inverse_weight));
      });
    }
    return saved;
  }

  __attribute__((noinline)) void add_parts(const Array& gradient, i64 kind, i64 begin,
                                           i64 end) const {
    if (gradient.data == nullptr) {
      return;
    }
    Real* const totals = m_buffers[sums_index(0, kind)];
    for (i64 part = 1; part < m_parts; ++part) {
      const Real* const sums = m_buffers[sums_index(part, kind)];
      for_each_lanes<Real>(begin, end, [&](auto lanes) {
        lanes.store(totals, lanes.load(totals) + lanes.load(sums));
      });
    }
    if (row_type() == Type::bfloat16) {
      reorder(totals + begin, end - begin, true);
    }
    write(gradient, begin, end - begin, totals + begin);
  }

  const Context& m_context;
  const Backward& m_call;
  bool m_direct;
  i64 m_part_rows;
  i64 m_parts;
  i64 m_first_sums;
  Buffers<Real> m_buffers;
};

}  // namespace opkiln::norm::cpu
