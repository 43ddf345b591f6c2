// The norms on the CPU. Where a call's activations share a type, rows are used where
// they lie; otherwise each passes through a buffer of Reals.
#pragma once

#include "cpu_rows.h"

namespace opkiln::norm::cpu {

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

template <class Real>
bool is_usable(Type type) {
  return k_type_of<Real> == Type::float32 || type == Type::float64;
}

inline void* element_if_any(const Array& array, i64 index) {
  return array.data == nullptr ? nullptr : element(array, index);
}

// Leaves a row's input in the first of two buffers. A sum is rounded as it is stored.
template <class Real>
__attribute__((noinline)) Real* stage_input(const Forward& call, const Buffers<Real>& buffers,
                                            i64 buffer, i64 start) {
  Real* const staged = buffers.widen(buffer, call.x, start);
  if (call.residual.data != nullptr) {
    const Real* const added = buffers.widen(buffer + 1, call.residual, start);
    for_each_lanes<Real>(0, call.width, [&](auto lanes) OPKILN_INLINE_LAMBDA {
      lanes.store(staged, lanes.load(staged) + lanes.load(added));
    });
  }
  if (call.sum.data != nullptr) {
    write(call.sum, start, call.width, staged);
    if (call.sum.type != k_type_of<Real>) {
      buffers.widen(buffer, call.sum, start);
    }
  }
  return staged;
}

template <bool Centered, class Real>
void forward(const Context& context, const Forward& call) {
  const Type type = call.x.type;
  const bool direct =
      type == call.y.type && is_usable<Real>(type) && is_absent_or(type, call.sum) &&
      (call.residual.data != nullptr ? call.residual.type == type : call.sum.data == nullptr);
  const Type row_type = direct ? type : k_type_of<Real>;
  const auto run_row = specialise<Real>(
      row_type, [](auto each) { return &forward_row<Centered, Real, decltype(each)>; });
  const i64 first_staged = 2L * call.affinity.samples;
  const Buffers<Real> buffers(context, first_staged + (direct ? 0 : 2 * context.threads),
                              call.width);
  if (!buffers) {
    return;
  }
  const bool has_bias = Centered || call.bias.data != nullptr;
  for (i64 sample = 0; sample < call.affinity.samples; ++sample) {
    const i64 start = sample * call.width;
    buffers.parameter(2 * sample, call.weight, start, 1, call.affinity.weight_offset, row_type);
    if (has_bias) {
      buffers.parameter(2 * sample + 1, call.bias, start, 0, 0, row_type);
    }
  }
  const bool streams = direct && is_streamed(call.y, call.rows, call.width);

  for_each_row(context, call.rows, call.width, [&](i64 row, i32 thread) {
    const i64 start = row * call.width;
    const i64 sample = call.affinity.samples > 1 ? row / call.affinity.sample_rows : 0;
    Real* const staged =
        direct ? nullptr : stage_input(call, buffers, first_staged + 2L * thread, start);
    const Statistics<Real> statistics = run_row(
        {direct ? element(call.x, start) : staged, direct ? element(call.y, start) : staged,
         buffers[2 * sample], has_bias ? buffers[2 * sample + 1] : nullptr, call.width,
         static_cast<Real>(call.eps), streams,
         direct ? element_if_any(call.residual, start) : nullptr, element_if_any(call.sum, start)});
    if (!direct) {
      write(call.y, start, call.width, staged);
    }
    write_statistic(call.mean, row, statistics.mean);
    write_statistic(call.rstd, row, statistics.rstd);
  });
}

// Each part of a sample's rows has its own sums for the parameters' gradients. The parts depend on
// the shape alone, so the result is the same for any number of threads.
template <bool Centered, class Real>
class BackwardPass {
 public:
  BackwardPass(const Context& context, const Backward& call)
      : m_context(context),
        m_call(call),
        m_direct(!call.from_output && call.dy.type == call.saved.type &&
                 call.dy.type == call.dx.type && is_usable<Real>(call.dy.type) &&
                 is_absent_or(call.dy.type, call.dsum) && call.dresidual.data == nullptr),
        m_samples(call.affinity.samples),
        m_kinds(kinds_of(call)),
        m_part_rows(rows_per_part(call.rows, call.width)),
        m_parts(larger(1, ceil_div(call.affinity.sample_rows, m_part_rows))),
        m_first_staged(k_first_weight + m_samples),
        m_first_sums(m_first_staged + (m_direct ? 0 : 3L * context.threads)),
        m_buffers(context, sums_index(has_column_sums(call) ? m_samples * m_parts : 0, 0),
                  call.width) {}

  void run() const {
    if (!m_buffers) {
      return;
    }
    prepare_parameters();
    m_context.parallel_for(m_samples * m_parts,
                           [&](i64 part, i32 thread) { run_part(part, thread); });
    if (has_column_sums(m_call)) {
      const i64 task_columns = larger(k_task_elements / m_parts / 256, 1) * 256;
      const i64 tasks = ceil_div(m_call.width, task_columns);
      m_context.parallel_for(m_samples * tasks, [&](i64 task, i32 /*thread*/) {
        const i64 begin = task % tasks * task_columns;
        const i64 end = smaller(begin + task_columns, m_call.width);
        add_parts(m_call.dweight, task / tasks, 0, begin, end);
        add_parts(m_call.dbias, task / tasks, 1, begin, end);
      });
    }
  }

 private:
  enum Buffer : i64 { k_bias, k_inverse_weight, k_first_weight };

  // Enough parts to balance many threads, but with enough rows that adding them up costs little.
  static i64 rows_per_part(i64 rows, i64 width) {
    const i64 preferred = larger(16, smaller(rows / 32, 128));
    return larger(larger(preferred, ceil_div(rows, 256)), ceil_div(k_task_elements, width));
  }

  Type row_type() const { return m_direct ? m_call.dy.type : k_type_of<Real>; }
  i64 sums_index(i64 part, i64 kind) const { return m_first_sums + part * m_kinds + kind; }

  void prepare_parameters() const {
    for (i64 sample = 0; sample < m_samples; ++sample) {
      m_buffers.parameter(k_first_weight + sample, m_call.weight, sample * m_call.width, 1,
                          m_call.affinity.weight_offset, row_type());
    }
    if (!m_call.from_output) {
      return;
    }
    m_buffers.parameter(k_bias, m_call.bias, 0, 0, 0, row_type());
    Real* const inverses = m_buffers[k_inverse_weight];
    for_each_lanes<Real>(0, m_call.width, [&](auto lanes) {
      lanes.store(inverses, 1 / lanes.load(m_buffers[k_first_weight]));
    });
  }

  void run_part(i64 part, i32 thread) const {
    const auto run_row = specialise<Real>(
        row_type(), [](auto type) { return &backward_row<Centered, Real, decltype(type)>; });
    const i64 sample = part / m_parts;
    BackwardRow<Real> work{};
    work.weight = m_buffers[k_first_weight + sample];
    work.width = m_call.width;
    work.streams = m_direct && is_streamed(m_call.dx, m_call.rows, m_call.width);
    work.recentre = !m_call.from_output;
    if (has_column_sums(m_call)) {
      work.dweight = m_buffers.fill(sums_index(part, 0), 0);
      work.dbias = m_kinds == 2 ? m_buffers.fill(sums_index(part, 1), 0) : nullptr;
    }
    const i64 first = sample * m_call.affinity.sample_rows + part % m_parts * m_part_rows;
    const i64 end = smaller(first + m_part_rows, (sample + 1) * m_call.affinity.sample_rows);
    for (i64 row = first; row < end; ++row) {
      const i64 start = row * m_call.width;
      work.rstd = read_statistic<Real>(m_call.rstd, row);
      work.mean = Centered && !m_call.from_output ? read_statistic<Real>(m_call.mean, row) : 0;
      work.scale = m_call.from_output ? 1 : work.rstd;
      if (m_direct) {
        work.dy = element(m_call.dy, start);
        work.x = element(m_call.saved, start);
        work.dx = element(m_call.dx, start);
        work.dsum = element_if_any(m_call.dsum, start);
        run_row(work);
      } else {
        const i64 buffer = m_first_staged + 3L * thread;
        Real* const gradient = m_buffers.widen(buffer, m_call.dy, start);
        work.dy = work.dx = gradient;
        work.x = stage_saved(buffer + 1, start);
        work.dsum =
            m_call.dsum.data == nullptr ? nullptr : m_buffers.widen(buffer + 2, m_call.dsum, start);
        run_row(work);
        write(m_call.dx, start, m_call.width, gradient);
        if (m_call.dresidual.data != nullptr) {
          write(m_call.dresidual, start, m_call.width, gradient);
        }
      }
    }
    finish_streaming();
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

  __attribute__((noinline)) void add_parts(const Array& gradient, i64 sample, i64 kind, i64 begin,
                                           i64 end) const {
    if (gradient.data == nullptr) {
      return;
    }
    Real* const totals = m_buffers[sums_index(sample * m_parts, kind)];
    for (i64 part = 1; part < m_parts; ++part) {
      const Real* const sums = m_buffers[sums_index(sample * m_parts + part, kind)];
      for_each_lanes<Real>(begin, end, [&](auto lanes) {
        lanes.store(totals, lanes.load(totals) + lanes.load(sums));
      });
    }
    if (row_type() == Type::bfloat16) {
      reorder(totals + begin, end - begin, true);
    }
    write(gradient, sample * m_call.width + begin, end - begin, totals + begin);
  }

  const Context& m_context;
  const Backward& m_call;
  bool m_direct;
  i64 m_samples;
  i64 m_kinds;
  i64 m_part_rows;
  i64 m_parts;  // Of each sample.
  i64 m_first_staged;
  i64 m_first_sums;
  Buffers<Real> m_buffers;
};

}  // namespace opkiln::norm::cpu
