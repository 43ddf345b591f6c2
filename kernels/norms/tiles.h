// Which of the fast kernels suits a call, and in what shape. The figures come from sweeps on
// Hopper. Every choice that this can make must be among the variants in both ops' op.toml.
//
// A fast kernel holds a row in registers, and so reads it once. Wider rows go to the streaming
// kernels, which read them two or three times. The widest rows, in 16 bits / in float32:
//
//                                  forward        backward from sm_90  backward before
//   aligned to 16 bytes            65536 / 32768  32768 / 32768        16384 / 8192
//   float32 parameters or output   32768          16384                16384
//   not aligned                    8192           4096                 4096
//
// With from_output, a residual, samples or an offset, they are aligned rows of 16384 / 8192.
#pragma once

#include "problem.h"
#include "rowwise/launch.h"

namespace opkiln::norm::gpu {

struct Layout {
  Type input;
  Type output;
  Type parameters;
  Type held;     // Of the rows that are normalised: the input's, or the sum's.
  i32 elements;  // In a pack.
  i64 packs;     // In a row.

  bool is_aligned() const { return elements > 1; }
  bool is_uniform() const { return parameters == input && output == input; }

  // Beside the input's own type, the fast kernels take only float32.
  bool takes(Type type) const { return type == input || type == Type::float32; }
};

// The template arguments that share.cuh explains, and how to launch the kernel. With no packs, it
// leaves the call to the streaming kernels, as we do for rare cases to keep the variants few.
struct Tile {
  i32 packs = 0;
  i32 kept = 0;
  i32 threads = 0;
  i32 block_threads = 0;  // Narrower rows share a block.
  i32 team_size = 1;      // Blocks for each row.

  Dim3 block(const Layout& layout) const {
    return block_for(ceil_div(layout.packs, team_size), packs, block_threads);
  }

  // Whether a multiprocessor's threads are enough for its share of that many rows.
  bool holds(const Layout& layout, i64 rows = 1) const {
    return rows * layout.packs <= i64{packs} * threads * team_size;
  }

  // Whether rows are so wide that prefetching them pays only beside LayerNorm's longer arithmetic.
  bool crowds_cache() const { return packs == 8 && team_size == 2; }
};

inline Tile forward_tile(const Layout& layout) {
  constexpr Tile k_narrow{1, 0, 1024, 128};
  constexpr Tile k_usual{4, 0, 1024, 128};
  constexpr Tile k_wide{8, 0, 1024, 128};
  // A multiprocessor should have room for two blocks, so that one loads while the other computes.
  const bool has_wide = layout.is_uniform();
  if (layout.is_aligned() && k_usual.holds(layout, has_wide ? 2 : 1)) {
    return layout.packs <= k_warp ? k_narrow : k_usual;
  }
  return has_wide && k_wide.holds(layout) ? k_wide : Tile{};
}

inline Tile backward_tile(const Layout& layout, bool from_output, const Gpu& gpu) {
  constexpr Tile k_unaligned{8, 8, 512, 256};
  constexpr Tile k_narrow{1, 1, 1024, 1024};
  constexpr Tile k_three_packs{3, 3, 512, 128};  // A warp for 768 16-bit elements.
  constexpr Tile k_usual{4, 1, 512, 128};
  constexpr Tile k_pair{4, 1, 512, 1, 2};
  constexpr Tile k_wide_pair{8, 1, 512, 1, 2};
  const bool is_float32 = layout.input == Type::float32;

  if (from_output) {
    const bool has_kernel = layout.is_aligned() && layout.output == layout.input;
    return has_kernel && k_usual.holds(layout) ? k_usual : Tile{};
  }
  if (!layout.is_aligned()) {
    return layout.is_uniform() && k_unaligned.holds(layout) ? k_unaligned : Tile{};
  }
  if (layout.packs <= k_warp) {
    return k_narrow;
  }
  if (ceil_div(layout.packs, k_warp) == 3 && !is_float32) {
    return k_three_packs;
  }
  const bool has_pairs = gpu.capability >= 90 && layout.is_uniform();
  if (k_usual.holds(layout, has_pairs ? 2 : 1)) {
    return k_usual;
  }
  if (!has_pairs) {
    return {};
  }
  if (k_pair.holds(layout)) {
    return k_pair;
  }
  return is_float32 && k_wide_pair.holds(layout) ? k_wide_pair : Tile{};
}

// For a call with a residual, samples or an offset. Its rows may be float32 beside 16-bit ones.
inline Tile fused_tile(const Layout& layout) {
  constexpr Tile k_only{4, 1, 512, 128};
  return layout.is_aligned() && k_only.holds(layout) ? k_only : Tile{};
}

// Eight floats would take two stores, each of which fills half of every sector that it touches. So
// a 16-bit row with a float32 output moves in twice as many packs of four, unless it is narrow.
inline void split_packs(Layout& layout, Tile& tile) {
  if (layout.output != layout.input && tile.packs > 1) {
    layout.elements /= 2;
    layout.packs *= 2;
    tile.packs *= 2;
  }
}

}  // namespace opkiln::norm::gpu
