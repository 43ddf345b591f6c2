// What the host tells the kernels. It all travels as kernel parameters, so that nothing is copied
// to the device first and a captured graph holds everything. They may take 4096 bytes.
#pragma once

#include "rule.h"

namespace opkiln {

// Adam's threads take over 80 registers. With small blocks a multiprocessor still holds several,
// so that some move data while another works out its coefficients.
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

// Consecutive, non-empty tensors, each cut into blocks.
struct Batch {
  static constexpr int k_capacity = 38;

  Flags flags;
  Totals* partials;  // One for each block, if the rule sums.
  i32 count;
  u32 first_blocks[k_capacity + 1];
  Item items[k_capacity];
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
