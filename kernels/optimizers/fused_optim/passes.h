// One pass of a rule over all tensors of a call, on the CPU or on a GPU.
#pragma once

#include "batch.h"
#include "cpu_chunks.h"

namespace opkiln {

// A rule with its type erased, so that the code around it is compiled once.
struct Kernel {
  const char* names[2];  // For float and for double arithmetic.
  const char* prepare_name;
  Loop loops[2];
  u32 rule_bytes;
  u32 coefficient_bytes;
  u32 reads;
  u32 writes;
  Reduction reduction;

  bool sums() const { return reduction == Reduction::sum || reduction == Reduction::largest; }
};

inline OPKILN_COLD Numbers numbers_of(const Tensor& tensor) {
  return {tensor.data, format_of(tensor.dtype)};
}

inline OPKILN_COLD Scalar scalar_of(const Tensor& tensor) {
  const Numbers numbers = numbers_of(tensor);
  if (!tensor.device.is_cuda()) {
    return known(numbers.get());
  }
  Scalar scalar;
  scalar.data = numbers.data;
  scalar.format = numbers.format;
  return scalar;
}

// Where each tensor's step number comes from.
struct Steps {
  Scalar common = known(1);
  const TensorList* finished = nullptr;  // A counter for each tensor, in place of `common`.

  Scalar of(i64 index) const {
    return finished != nullptr ? scalar_of((*finished)[index]) : common;
  }
  double increment() const { return finished != nullptr ? 1 : 0; }
};

inline OPKILN_COLD PackedItem packed(const Item& item, u32 first_block) {
  PackedItem result{{},
                    item.size,
                    Arrangement().with_modes(item.modes),
                    first_block,
                    static_cast<u32>(item.position.index),
                    identity_of(item)};
  for (int operand = 0; operand < k_max_operands; ++operand) {
    // The kernel works out an address even for an operand that is absent.
    result.data[operand] = item.data[item.formats[operand] != Format::none ? operand : 0];
    result.arrangement = result.arrangement.with(1U << operand, item.formats[operand]);
    if (reinterpret_cast<u64>(item.data[operand]) % 16 != 0) {
      result.arrangement = result.arrangement.unaligned();
    }
  }
  return result;
}

inline OPKILN_COLD double load_double(const Item& item, int operand, i64 at) {
  const void* data = item.data[operand];
  double value = 0;
  switch (item.formats[operand]) {
    case Format::float64:
      __builtin_memcpy(&value, static_cast<const char*>(data) + at * sizeof value, sizeof value);
      return value;
    case Format::float32:
      return simd::load(static_cast<const float*>(data) + at, 1)[0];
    case Format::bfloat16:
      return simd::load(static_cast<const bfloat16*>(data) + at, 1)[0];
    case Format::float16:
      return simd::load(static_cast<const half*>(data) + at, 1)[0];
    default:
      return value;
  }
}

inline OPKILN_COLD void store_double(const Item& item, int operand, i64 at, double value) {
  void* data = item.data[operand];
  const simd::Floats narrow = static_cast<float>(value);
  switch (item.formats[operand]) {
    case Format::float64:
      __builtin_memcpy(static_cast<char*>(data) + at * sizeof value, &value, sizeof value);
      break;
    case Format::float32:
      return simd::store(static_cast<float*>(data) + at, narrow, 1);
    case Format::bfloat16:
      return simd::store(static_cast<bfloat16*>(data) + at, narrow, 1);
    case Format::float16:
      return simd::store(static_cast<half*>(data) + at, narrow, 1);
    default:
      break;
  }
}

// The value as an operand of that format holds it.
inline OPKILN_COLD double as_stored(Item item, int operand, double value) {
  double room = 0;
  item.data[operand] = &room;
  store_double(item, operand, 0, value);
  return load_double(item, operand, 0);
}

// For float64, which is for checking results more than for speed.
template <class Rule>
OPKILN_COLD Totals double_loop(const void* rule, const Item& item, i64 begin, i64 end) {
  const auto step = static_cast<const Rule*>(rule)->template prepare<double>(item.position);
  Totals totals{0, 0};
  for (i64 at = begin; at < end; ++at) {
    double x[k_slots];
    for (int slot = 0; slot < k_slots; ++slot) {
      x[slot] = Rule::k_reads >> slot & 1 ? load_double(item, slot, at) : 0;
    }
    if ((item.modes & Rule::k_modes & k_follows) != 0) {
      const double found = load_double(item, Operand::copy, at);
      x[Operand::p] =
          found == as_stored(item, Operand::copy, x[Operand::p]) ? x[Operand::p] : found;
    }
    step(x);
    for (int operand = 0; operand < k_max_operands; ++operand) {
      if ((item.modes & Rule::k_modes & k_dithers) != 0 && (k_dithered >> operand & 1) != 0 &&
          item.formats[operand] == Format::bfloat16) {
        const u32 noise =
            noise_at(seed_of(item), u32(at), bit_cast<u32>(float(x[Operand::unscaled])));
        x[operand] = dithered_number(operand, float(x[operand]), noise);
      }
      if (Rule::k_writes >> operand & 1 && item.formats[operand] != Format::none) {
        store_double(item, operand, at,
                     operand == Operand::copy ? load_double(item, Operand::p, at) : x[operand]);
      }
    }
    totals = combine(Rule::k_reduction, totals, {x[k_first_term], x[k_second_term]});
  }
  return totals;
}

// Its functions return false after a failure, which the context has recorded.
struct Pass {
  const Context& context;
  const Kernel& kernel;
  const void* rule;
  const Lists& lists;
  const Steps& steps;
  const Flags& flags;
  Totals* totals;  // If the rule sums: room for each tensor's, and last for all together.
  bool in_order;   // Each tensor is finished before the next is begun.

  OPKILN_COLD Totals* make_partials(i64 count) const {
    return static_cast<Totals*>(context.workspace((count + 1) * sizeof(Totals)));
  }

  OPKILN_COLD bool run_on_cpu() const {
    const Chunks chunks(context, lists);
    Totals* const partials =
        chunks.is_valid() ? make_partials(chunks.first(lists.size())) : nullptr;
    if (partials == nullptr) {
      return false;
    }
    chunks.for_each(in_order, [&](i64 chunk, i64 index, i64 begin) {
      Item mine = lists.item(index, steps.of(index).get() + steps.increment());
      partials[chunk] = mine.is_double ? kernel.loops[1](rule, mine, begin, chunk_end(mine, begin))
                                       : run_chunk(kernel.loops[0], rule, kernel.writes,
                                                   kernel.reduction, mine, begin);
    });
    Totals of_all{0, 0};
    for (i64 index = 0; index < lists.size(); ++index) {
      Totals of_tensor{0, 0};
      for (i64 chunk = chunks.first(index); chunk < chunks.first(index + 1); ++chunk) {
        of_tensor = combine(kernel.reduction, of_tensor, partials[chunk]);
      }
      of_all = combine(kernel.reduction, of_all, of_tensor);
      if (kernel.sums()) {
        totals[index] = of_tensor;
      }
    }
    if (kernel.sums()) {
      totals[lists.size()] = of_all;
    }
    flags.note(of_all);
    return true;
  }

  OPKILN_COLD u32 blocks_of(i64 index) const {
    return (size_of(*lists.at(0, index)) + k_block_elements - 1) / k_block_elements;
  }

  OPKILN_COLD bool run_on_gpu() const {
    void* const coefficients = context.workspace(lists.size() * kernel.coefficient_bytes);
    if (coefficients == nullptr || !launch_preparations(coefficients)) {
      return false;
    }
    if (!kernel.sums()) {
      return launch_batches(coefficients, nullptr);
    }
    i64 blocks = 0;
    for (i64 index = 0; index < lists.size(); ++index) {
      blocks += blocks_of(index);
    }
    Totals* const partials = make_partials(blocks);
    return partials != nullptr && launch_batches(coefficients, partials) &&
           launch_gathers(partials);
  }

  OPKILN_COLD bool launch_preparations(void* coefficients) const {
    StepNumbers numbers;
    numbers.skip = flags.skip;
    numbers.coefficients = coefficients;
    numbers.increment = steps.increment();
    for (i64 index = 0; index < lists.size();) {
      numbers.first = index;
      u32 count = 0;
      for (; count < StepNumbers::k_capacity && index < lists.size(); ++count, ++index) {
        numbers.steps[count] = steps.of(index);
      }
      const LaunchShape shape{{count}, {1}};
      const void* const arguments[] = {rule, &numbers};
      const u32 sizes[] = {kernel.rule_bytes, sizeof numbers};
      if (!context.launch_fn(&context, kernel.prepare_name, &shape, arguments, sizes, 2)) {
        return false;
      }
    }
    return true;
  }

  OPKILN_COLD bool launch_batches(const void* coefficients, Totals* partials) const {
    Batch batch;
    batch.flags = flags;
    batch.coefficients = coefficients;
    batch.partials = partials;
    for (i64 index = 0; index < lists.size();) {
      bool is_double = false;
      u32 blocks = 0;
      for (batch.count = 0; index < lists.size(); ++index) {
        const Item next = lists.item(index, 0);
        if (next.size == 0) {
          continue;
        }
        if (batch.count > 0 &&
            (in_order || batch.count == Batch::k_capacity || next.is_double != is_double)) {
          break;
        }
        is_double = next.is_double;
        batch.items[batch.count++] = packed(next, blocks);
        blocks += blocks_of(index);
      }
      const LaunchShape shape{{blocks}, {k_block_threads}};
      if (blocks > 0 && !context.launch(kernel.names[is_double ? 1 : 0], shape, batch)) {
        return false;
      }
      batch.partials += kernel.sums() ? blocks : 0;
    }
    return true;
  }

  // Blocks' totals are combined by a later kernel, not by atomics, so the order never varies.
  OPKILN_COLD bool launch_gathers(const Totals* partials) const {
    Ranges ranges;
    ranges.flags = flags;
    ranges.in = partials;
    ranges.reduction = kernel.reduction;
    ranges.bounds[0] = 0;
    for (i64 index = 0; index < lists.size();) {
      ranges.out = totals + index;
      u32 count = 0;
      for (; count < Ranges::k_capacity && index < lists.size(); ++count, ++index) {
        ranges.bounds[count + 1] = ranges.bounds[count] + blocks_of(index);
      }
      if (!context.launch("opkiln::gather", {{count}, {k_block_threads}}, ranges)) {
        return false;
      }
      ranges.bounds[0] = ranges.bounds[count];
    }
    ranges.in = totals;
    ranges.out = totals + lists.size();
    ranges.bounds[0] = 0;
    ranges.bounds[1] = lists.size();
    return context.launch("opkiln::gather", {{1}, {k_block_threads}}, ranges);
  }
};

}  // namespace opkiln
