// The shapes in which kernels on rows are launched.
#pragma once

#include "arguments.h"
#include "kernel_name.h"

namespace opkiln::rowwise {

constexpr i64 k_warp = 32;
constexpr i64 k_pack_bytes = 16;

inline i64 power_of_two_from(i64 value) {
  return value <= 1 ? 1 : 2L << (63 - __builtin_clzl(value - 1));
}

// A block for rows of `items`, of which each thread takes `share` if the row needs whole warps. It
// has as many rows as fit in `threads`, and at least one.
inline Dim3 block_for(i64 items, i64 share, i64 threads) {
  const i64 x =
      items <= k_warp ? power_of_two_from(items) : ceil_div(items, k_warp * share) * k_warp;
  return {static_cast<u32>(x), static_cast<u32>(power_of_two_from(threads / x / 2 + 1))};
}

inline LaunchShape row_grid(i64 rows, Dim3 block) {
  return {{static_cast<u32>(ceil_div(rows, block.y))}, block};
}

inline Dim3 streaming_block(i64 width) {
  return block_for(smaller(ceil_div(width, k_chunk), 2L * k_streaming_threads), 2, 128);
}

template <class... Arrays>
bool start_at_packs(const Arrays&... arrays) {
  return (reinterpret_cast<u64>(arrays.data) | ...) % k_pack_bytes == 0;
}

// How many elements of that type a thread moves at once.
inline i32 pack_elements(Type type, i64 width, bool aligned) {
  const i64 widest = k_pack_bytes / size_of(type);
  return static_cast<i32>(aligned && width % widest == 0 ? widest : 1);
}

// Prefetching needs an L2 cache of tens of megabytes, or it evicts rows before they are used.
inline bool has_large_cache(const Gpu& gpu) { return gpu.capability == 80 || gpu.capability >= 89; }

// How many rows ahead a kernel prefetches, if its blocks do not stay resident.
inline i32 lookahead_rows(const Gpu& gpu, i64 row_bytes) {
  constexpr i64 k_bytes_for_each_multiprocessor = 40960;
  return static_cast<i32>(has_large_cache(gpu) * k_bytes_for_each_multiprocessor *
                          gpu.multiprocessors / row_bytes);
}

}  // namespace opkiln::rowwise
