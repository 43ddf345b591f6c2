// What the host tells the kernels. It all travels as kernel parameters, so that nothing is copied
// to the device first and a captured graph holds everything. They may take 4096 bytes.
#pragma once

#include "rule.h"

namespace opkiln {

constexpr int k_block_threads = 128;
constexpr int k_block_elements = 4096;

// Both ends of a call that handles overflow. They may be the same tensor.
struct Flags {
  Scalar skip;        // Unless this is zero, nothing is done.
  Numbers found_inf;  // Set to 1 by a reduction that meets a value that is not finite.

  OPKILN_RULE void note(Totals totals) const {
    if (!is_finite(totals.first) || !is_finite(totals.second)) {
      found_inf.set(1);
    }
  }
};

// What one kernel works out for each tensor in float64, so that the next need not in each block.
template <class Rule>
struct alignas(16) Coefficients {
  typename Rule::template Step<float> narrow;
  bool is_skipped;
  u32 step_number;
  typename Rule::template Step<double> wide;
};

// The step numbers of consecutive tensors.
struct StepNumbers {
  static constexpr int k_capacity = 224;

  Scalar skip;
  void* coefficients;  // For all of the call's tensors.
  i64 first;
  double increment;
  Scalar steps[k_capacity];
};

// How an item lies in memory and is treated, in one word, so that a kernel can tell the usual cases
// at once and have them as constants.
class Arrangement {
 public:
  OPKILN_RULE Arrangement with(u32 operands, Format format) const {
    return with_bits(format == Format::none ? 0 : operands << shift_of(format));
  }
  OPKILN_RULE Arrangement with_modes(u32 modes) const { return with_bits(modes << k_modes_shift); }
  OPKILN_RULE Arrangement unaligned() const { return with_bits(k_unaligned); }

  // Those of `operands` that have the format.
  OPKILN_RULE u32 in(Format format, u32 operands) const {
    return m_bits >> shift_of(format) & operands & ((1U << k_max_operands) - 1);
  }
  OPKILN_RULE u32 in_16_bits(u32 operands) const {
    return in(Format::bfloat16, operands) | in(Format::float16, operands);
  }
  OPKILN_RULE bool has_any(u32 operands) const {
    return (in_16_bits(operands) | in(Format::float32, operands) | in(Format::float64, operands)) !=
           0;
  }
  OPKILN_RULE bool has_mode(u32 mode) const { return (m_bits & mode << k_modes_shift) != 0; }
  OPKILN_RULE bool is_aligned() const { return (m_bits & k_unaligned) == 0; }
  OPKILN_RULE bool operator==(Arrangement other) const { return m_bits == other.m_bits; }

 private:
  // A set of operands for each of the four formats, then the modes, whose bits follow one such set.
  static constexpr int k_modes_shift = 3 * k_max_operands;
  static constexpr u32 k_unaligned = 1U << 31;

  static OPKILN_RULE int shift_of(Format format) { return (int(format) - 1) * k_max_operands; }

  OPKILN_RULE Arrangement with_bits(u32 bits) const {
    Arrangement result;
    result.m_bits = m_bits | bits;
    return result;
  }

  u32 m_bits = 0;
};

// An Item, in few bytes, since those decide how many tensors fit in one launch.
struct PackedItem {
  void* data[k_max_operands];
  i64 size;
  Arrangement arrangement;
  u32 first_block;
  u32 index;
  u32 identity;  // For dither.h.
};

// Consecutive, non-empty tensors, each cut into blocks.
struct Batch {
  static constexpr int k_capacity = 50;

  Flags flags;
  const void* coefficients;
  Totals* partials;  // One for each block, if the rule sums.
  i32 count;
  PackedItem items[k_capacity];
};

// Block i combines in[bounds[i]] up to in[bounds[i + 1]] into out[i].
struct Ranges {
  static constexpr int k_capacity = 1000;

  Flags flags;
  const Totals* in;
  Totals* out;
  Reduction reduction;
  u32 bounds[k_capacity + 1];
};

}  // namespace opkiln
