// The elements that a block works on at once, and the two ways to move them.
#pragma once

#include "batch.h"
#include "device.cuh"

namespace opkiln {

// Floats go eight to a thread, so that 16-bit operands also move 16 bytes at a time.
template <class S>
struct Tile {
  static constexpr int k_width = sizeof(S) == sizeof(float) ? 8 : 2;
  static constexpr int k_size = k_width * k_block_threads;

  S x[k_width][k_slots];
};

OPKILN_DEVICE bool has(u32 operands, int operand) { return (operands >> operand & 1) != 0; }

// A value as that operand would hold it.
template <class S>
OPKILN_DEVICE S rounded_to(Arrangement arrangement, u32 operand, S value) {
  if (arrangement.in(Format::bfloat16, operand) != 0) {
    return to_float(from_float<bfloat16>(float(value)));
  }
  if (arrangement.in(Format::float16, operand) != 0) {
    return to_float(from_float<half>(float(value)));
  }
  return arrangement.in(Format::float32, operand) != 0 ? float(value) : value;
}

// Moves a tile element by element: any alignment, any length.
template <class S>
struct Elements {
  static constexpr int k_width = Tile<S>::k_width;

  i64 first;  // This thread's; its others follow a block's width apart.
  int left;

  OPKILN_DEVICE bool holds(int i) const { return i * k_block_threads < left; }
  OPKILN_DEVICE u32 element(int i) const { return u32(first) + i * k_block_threads; }

  template <bool k_stores, class T>
  OPKILN_DEVICE void move_as(void* data, int operand, Tile<S>& tile) const {
    T* const mine = static_cast<T*>(data) + first;
#pragma unroll
    for (int i = 0; i < k_width; ++i) {
      if (!k_stores) {
        tile.x[i][operand] =
            (holds(i) ? load_pack<1>(mine + i * k_block_threads) : Pack<T, 1>{})[0];
      } else if (holds(i)) {
        const Widened<T> value[1] = {Widened<T>(tile.x[i][operand])};
        store_pack(mine + i * k_block_threads, value);
      }
    }
  }

  template <bool k_stores>
  OPKILN_DEVICE void move(const PackedItem& item, u32 operands, Tile<S>& tile) const {
    const Arrangement formats = item.arrangement;
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      if (has(formats.in(Format::float32, operands), operand)) {
        move_as<k_stores, float>(item.data[operand], operand, tile);
      } else if (has(formats.in(Format::bfloat16, operands), operand)) {
        move_as<k_stores, bfloat16>(item.data[operand], operand, tile);
      } else if (has(formats.in(Format::float16, operands), operand)) {
        move_as<k_stores, half>(item.data[operand], operand, tile);
      } else if (sizeof(S) == sizeof(double) &&
                 has(formats.in(Format::float64, operands), operand)) {
        move_as<k_stores, S>(item.data[operand], operand, tile);
      }
    }
  }

  OPKILN_DEVICE void load(const PackedItem& item, u32 operands, Tile<S>& tile) const {
    move<false>(item, operands, tile);
  }

  OPKILN_DEVICE void store(const PackedItem& item, u32 operands, Tile<S>& tile) const {
    move<true>(item, operands, tile);
  }
};

// Moves a whole, aligned tile of floats in 16-byte packs.
struct Packs {
  using Raw = Pack<u32, 4>;

  i64 first;  // Of this thread's first four elements.
  int gap;    // In packs, to its other four: 1 if some operand is 16-bit, else a warp's width.

  OPKILN_DEVICE bool holds(int /*i*/) const { return true; }
  OPKILN_DEVICE u32 element(int i) const { return u32(first) + i / 4 * 4 * gap + i % 4; }

  OPKILN_DEVICE Raw* first_pack(const PackedItem& item, int operand, bool is_wide) const {
    return reinterpret_cast<Raw*>(static_cast<char*>(item.data[operand]) +
                                  (is_wide ? 4 * first : 2 * first));
  }

  // Every load is issued before any is converted, so that all are in flight together.
  OPKILN_DEVICE void load(const PackedItem& item, u32 operands, Tile<float>& tile) const {
    const Arrangement formats = item.arrangement;
    const u32 wide = formats.in(Format::float32, operands);
    Raw low[k_max_operands] = {};
    Raw high[k_max_operands] = {};
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Raw* const packs = first_pack(item, operand, has(wide, operand));
      if (has(wide | formats.in_16_bits(operands), operand)) {
        low[operand] = packs[0];
      }
      if (has(wide, operand)) {
        high[operand] = packs[gap];
      }
    }
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      if (has(formats.in(Format::bfloat16, operands), operand)) {
        widen_pairs<bfloat16>(low[operand], operand, tile);
      } else if (has(formats.in(Format::float16, operands), operand)) {
        widen_pairs<half>(low[operand], operand, tile);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          tile.x[i][operand] = bit_cast<float>((i < 4 ? low : high)[operand][i % 4]);
        }
      }
    }
  }

  template <class T>
  static OPKILN_DEVICE void widen_pairs(Raw pairs, int operand, Tile<float>& tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      tile.x[i][operand] = pair_to_float<T>(pairs[i / 2], i % 2);
    }
  }

  template <class T>
  static OPKILN_DEVICE Raw narrow_pairs(int operand, const Tile<float>& tile) {
    Raw pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs.values[i] = pair_from_floats<T>(tile.x[2 * i][operand], tile.x[2 * i + 1][operand]);
    }
    return pairs;
  }

  // With a store in each format's branch, the compiler would merge them into 4-byte ones.
  OPKILN_DEVICE void store(const PackedItem& item, u32 operands, const Tile<float>& tile) const {
    const Arrangement formats = item.arrangement;
    const u32 wide = formats.in(Format::float32, operands);
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      if (!has(wide | formats.in_16_bits(operands), operand)) {
        continue;
      }
      Raw low;
      Raw high;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        low.values[i] = bit_cast<u32>(tile.x[i][operand]);
        high.values[i] = bit_cast<u32>(tile.x[i + 4][operand]);
      }
      if (has(formats.in(Format::bfloat16, operands), operand)) {
        low = narrow_pairs<bfloat16>(operand, tile);
      } else if (has(formats.in(Format::float16, operands), operand)) {
        low = narrow_pairs<half>(operand, tile);
      }
      Raw* const packs = first_pack(item, operand, has(wide, operand));
      packs[0] = low;
      if (has(wide, operand)) {
        packs[gap] = high;
      }
    }
  }
};

}  // namespace opkiln
