// Cuts the tensors of a call into chunks, and spreads those over the CPU's threads.
#pragma once

#include "cpu_loop.h"
#include "lists.h"

namespace opkiln {

// Long enough to hide the set-up, short enough to keep threads level and float sums accurate.
// It does not depend on the number of threads, so neither does any sum.
constexpr i64 k_chunk_size = 32768;

// `count` is even.
inline OPKILN_COLD void copy_bytes(void* to, const void* from, i64 count) {
  using Unit = u16 __attribute__((aligned(1), may_alias));
  // Volatile keeps this from becoming a call to memcpy, which ops do not link.
  for (i64 unit = 0; unit < count / 2; ++unit) {
    static_cast<volatile Unit*>(to)[unit] = static_cast<const Unit*>(from)[unit];
  }
}

// Runs the last, partial stride in padded buffers, so that every element meets the same code.
inline OPKILN_COLD Totals run_tail(Loop loop, const void* rule, u32 writes, Item& item, i64 begin) {
  Pair buffers[k_max_operands];
  char* tails[k_max_operands];
  i64 bytes[k_max_operands];
  const i64 count = item.size - begin;
  for (int operand = 0; operand < k_max_operands; ++operand) {
    const i64 width = item.formats[operand] == Format::none ? 0 : bytes_of(item.formats[operand]);
    tails[operand] = static_cast<char*>(item.data[operand]) + begin * width;
    bytes[operand] = count * width;
    // Elements keep their numbers, on which their random rounding depends.
    item.data[operand] =
        reinterpret_cast<void*>(reinterpret_cast<u64>(buffers + operand) - begin * width);
    buffers[operand].a = buffers[operand].b = 0;
    copy_bytes(buffers + operand, tails[operand], bytes[operand]);
  }
  const Totals totals = loop(rule, item, begin, item.size);
  for (int operand = 0; operand < k_max_operands; ++operand) {
    copy_bytes(tails[operand], buffers + operand, (writes >> operand & 1) * bytes[operand]);
  }
  return totals;
}

inline i64 chunk_end(const Item& item, i64 begin) {
  return begin + k_chunk_size < item.size ? begin + k_chunk_size : item.size;
}

// Runs the chunk that starts at `begin`. The item is used up.
inline OPKILN_COLD Totals run_chunk(Loop loop, const void* rule, u32 writes, Reduction reduction,
                                    Item& item, i64 begin) {
  const i64 end = chunk_end(item, begin);
  const i64 whole = end - end % k_stride;
  const Totals totals = loop(rule, item, begin, whole);
  return whole == end ? totals
                      : combine(reduction, totals, run_tail(loop, rule, writes, item, whole));
}

class Chunks {
 public:
  OPKILN_COLD Chunks(const Context& context, const Lists& lists)
      : m_context(context),
        m_tensors(lists.size()),
        m_first(static_cast<i64*>(context.workspace((m_tensors + 1) * sizeof(i64)))) {
    if (m_first == nullptr) {
      return;
    }
    m_first[0] = 0;
    for (i64 index = 0; index < m_tensors; ++index) {
      const i64 size = size_of(*lists.at(0, index));
      m_elements += size;
      m_first[index + 1] = m_first[index] + (size + k_chunk_size - 1) / k_chunk_size;
    }
  }

  // False if there was no memory, which the context has recorded.
  bool is_valid() const { return m_first != nullptr; }

  // The number of a tensor's first chunk; one past the last tensor, the number of chunks.
  i64 first(i64 index) const { return m_first[index]; }

  // Calls body(chunk, tensor's index, first element) for every chunk. With `in_order`, a tensor is
  // finished before the next is begun.
  template <class Body>
  void for_each(bool in_order, const Body& body) const {
    const i64 together = in_order ? 1 : m_tensors;
    for (i64 done = 0; done < m_tensors; done += together) {
      const i64 begin = first(done);
      const i64 end = first(done + together);
      // Waking threads costs more than a few small tensors do.
      const i64 tasks = m_elements > k_chunk_size ? end - begin : 1;
      m_context.parallel_for(tasks, [&](i64 task, i32 /*thread*/) OPKILN_COLD {
        i64 index = tensor_of(begin + task);
        for (i64 chunk = begin + task; chunk < end; chunk += tasks) {
          while (first(index + 1) <= chunk) {
            ++index;
          }
          body(chunk, index, (chunk - first(index)) * k_chunk_size);
        }
      });
    }
  }

 private:
  i64 tensor_of(i64 chunk) const {
    i64 low = 0;
    for (i64 high = m_tensors; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (first(middle) <= chunk ? low : high) = middle;
    }
    return low;
  }

  const Context& m_context;
  i64 m_tensors;
  i64* m_first;
  i64 m_elements = 0;
};

}  // namespace opkiln
