// Finds out whether the positions of a call's lists may be worked on at the same time.
#pragma once

#include "lists.h"

namespace opkiln {

class Overlap {
 public:
  // Whether one position writes what another touches. The lists have passed `check`, which judges
  // the tensors within a position.
  static OPKILN_COLD bool exists(const Lists& lists, u32 writes) {
    const i64 cells = lists.size() > 1 ? lists.size() * k_max_operands : 0;
    const auto is_written = [&](i64 cell) { return (writes >> cell % k_max_operands & 1) != 0; };
    // Ops have no heap, so the written spans are sorted a stackful at a time.
    for (i64 next = 0; next < cells && writes != 0;) {
      Overlap written;
      for (; next < cells && written.m_count < k_capacity; ++next) {
        if (is_written(next)) {
          written.add(span_of(lists, next));
        }
      }
      if (!written.sort()) {
        return true;
      }
      for (i64 cell = 0; cell < cells; ++cell) {
        if ((cell >= next || !is_written(cell)) && written.meets(span_of(lists, cell))) {
          return true;
        }
      }
    }
    return false;
  }

 private:
  static constexpr i64 k_capacity = 2048;

  struct Span {
    u64 begin;
    u64 end;
    i64 position;
  };

  static OPKILN_COLD Span span_of(const Lists& lists, i64 cell) {
    const i64 position = cell / k_max_operands;
    const Tensor* tensor = lists.at(static_cast<int>(cell % k_max_operands), position);
    const u64 begin = tensor != nullptr ? reinterpret_cast<u64>(tensor->data) : 0;
    return {begin, tensor != nullptr ? begin + size_of(*tensor) * tensor->dtype.bytes() : 0,
            position};
  }

  static bool collide(const Span& a, const Span& b) {
    return a.begin < b.end && b.begin < a.end && a.position != b.position;
  }

  void add(const Span& span) {
    m_spans[m_count] = span;
    m_count += span.begin != span.end ? 1 : 0;
  }

  // A Shell sort, for its few instructions. False if two of the spans collide.
  OPKILN_COLD bool sort() {
    for (i64 gap = m_count; gap > 1;) {
      gap = gap / 3 + (gap < 3 ? 1 : 0);
      for (i64 from = gap; from < m_count; ++from) {
        const Span moved = m_spans[from];
        i64 to = from;
        for (; to >= gap && m_spans[to - gap].begin > moved.begin; to -= gap) {
          m_spans[to] = m_spans[to - gap];
        }
        m_spans[to] = moved;
      }
    }
    for (i64 at = 1; at < m_count; ++at) {
      if (collide(m_spans[at - 1], m_spans[at])) {
        return false;
      }
    }
    return true;
  }

  // The sorted spans are apart, so it is enough to look at the last that begins before its end.
  OPKILN_COLD bool meets(const Span& span) const {
    i64 low = 0;
    for (i64 high = span.begin == span.end ? 0 : m_count; low < high;) {
      const i64 middle = (low + high) / 2;
      m_spans[middle].begin < span.end ? low = middle + 1 : high = middle;
    }
    return low > 0 && collide(m_spans[low - 1], span);
  }

  i64 m_count = 0;
  Span m_spans[k_capacity];
};

}  // namespace opkiln
