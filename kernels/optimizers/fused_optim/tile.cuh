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

template <class S>
OPKILN_DEVICE S rounded_to(Format format, S value) {
  if (format == Format::bfloat16) {
    return to_float(from_float<bfloat16>(float(value)));
  }
  if (format == Format::float16) {
    return to_float(from_float<half>(float(value)));
  }
  return format == Format::float32 ? float(value) : value;
}

// Moves a tile element by element: any alignment, any length.
template <class S>
struct Elements {
  static constexpr int k_width = Tile<S>::k_width;

  i64 first;  // This thread's; its others follow a block's width apart.
  int left;

  OPKILN_DEVICE bool holds(int i) const { return i * k_block_threads < left; }
  OPKILN_DEVICE u32 element(int i) const { return u32(first) + i * k_block_threads; }

  static OPKILN_DEVICE S widen(double value) { return S(value); }
  static OPKILN_DEVICE S widen(float value) { return value; }
  static OPKILN_DEVICE S widen(half value) { return to_float(value); }
  static OPKILN_DEVICE S widen(bfloat16 value) { return to_float(value); }
  static OPKILN_DEVICE void put(double& to, S value) { to = value; }
  template <class T>
  static OPKILN_DEVICE void put(T& to, S value) {
    to = from_float<T>(float(value));
  }

  template <bool k_stores, class T>
  OPKILN_DEVICE void move_as(void* data, int operand, Tile<S>& tile) const {
    T* const mine = static_cast<T*>(data) + first;
#pragma unroll
    for (int i = 0; i < k_width; ++i) {
      if (!k_stores) {
        tile.x[i][operand] = widen(holds(i) ? mine[i * k_block_threads] : T{});
      } else if (holds(i)) {
        put(mine[i * k_block_threads], tile.x[i][operand]);
      }
    }
  }

  template <bool k_stores>
  OPKILN_DEVICE void move(const Item& item, u32 operands, Tile<S>& tile) const {
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Format format = has(operands, operand) ? item.formats[operand] : Format::none;
      if (format == Format::float32) {
        move_as<k_stores, float>(item.data[operand], operand, tile);
      } else if (format == Format::bfloat16) {
        move_as<k_stores, bfloat16>(item.data[operand], operand, tile);
      } else if (format == Format::float16) {
        move_as<k_stores, half>(item.data[operand], operand, tile);
      } else if (sizeof(S) == sizeof(double) && format == Format::float64) {
        move_as<k_stores, double>(item.data[operand], operand, tile);
      }
    }
  }

  OPKILN_DEVICE void load(const Item& item, u32 operands, Tile<S>& tile) const {
    move<false>(item, operands, tile);
  }

  OPKILN_DEVICE void store(const Item& item, u32 operands, Tile<S>& tile) const {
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

  OPKILN_DEVICE Raw* first_pack(const Item& item, int operand) const {
    const int shift = item.formats[operand] == Format::float32 ? 2 : 3;
    return static_cast<Raw*>(item.data[operand]) + (first >> shift);
  }

  // Every load is issued before any is converted, so that all are in flight together.
  OPKILN_DEVICE void load(const Item& item, u32 operands, Tile<float>& tile) const {
    Raw low[k_max_operands] = {};
    Raw high[k_max_operands] = {};
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Format format = has(operands, operand) ? item.formats[operand] : Format::none;
      if (format != Format::none) {
        low[operand] = first_pack(item, operand)[0];
      }
      if (format == Format::float32) {
        high[operand] = first_pack(item, operand)[gap];
      }
    }
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      if (has(operands, operand)) {
        widen(item.formats[operand], low[operand], high[operand], operand, tile);
      }
    }
  }

  static OPKILN_DEVICE void widen(Format format, Raw low, Raw high, int operand,
                                  Tile<float>& tile) {
    if (format == Format::bfloat16) {
      widen_pairs<bfloat16>(low, operand, tile);
    } else if (format == Format::float16) {
      widen_pairs<half>(low, operand, tile);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        tile.x[i][operand] = bit_cast<float>(low[i]);
        tile.x[i + 4][operand] = bit_cast<float>(high[i]);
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
  OPKILN_DEVICE void store(const Item& item, u32 operands, const Tile<float>& tile) const {
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Format format = has(operands, operand) ? item.formats[operand] : Format::none;
      if (format == Format::none) {
        continue;
      }
      Raw low;
      Raw high;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        low.values[i] = bit_cast<u32>(tile.x[i][operand]);
        high.values[i] = bit_cast<u32>(tile.x[i + 4][operand]);
      }
      if (format == Format::bfloat16) {
        low = narrow_pairs<bfloat16>(operand, tile);
      } else if (format == Format::float16) {
        low = narrow_pairs<half>(operand, tile);
      }
      Raw* const packs = first_pack(item, operand);
      packs[0] = low;
      if (format == Format::float32) {
        packs[gap] = high;
      }
    }
  }
};

}  // namespace opkiln
