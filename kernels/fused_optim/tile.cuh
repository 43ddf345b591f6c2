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
  int gap;    // To its other four: adjacent if some operand is 16-bit, else a warp's width away.

  OPKILN_DEVICE bool holds(int /*i*/) const { return true; }

  // Every load is issued before any is converted, so that all are in flight together.
  OPKILN_DEVICE void load(const Item& item, u32 operands, Tile<float>& tile) const {
    Raw low[k_max_operands] = {};
    Raw high[k_max_operands] = {};
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Format format = has(operands, operand) ? item.formats[operand] : Format::none;
      const u32* words = static_cast<const u32*>(item.data[operand]);
      if (format != Format::none) {
        low[operand] = load_pack<4>(words + (format == Format::float32 ? first : first >> 1));
      }
      if (format == Format::float32) {
        high[operand] = load_pack<4>(words + first + gap);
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

  OPKILN_DEVICE void store(const Item& item, u32 operands, const Tile<float>& tile) const {
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      const Format format = has(operands, operand) ? item.formats[operand] : Format::none;
      float all[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        all[i] = tile.x[i][operand];
      }
      if (format == Format::float32) {
        const float low[] = {all[0], all[1], all[2], all[3]};
        const float high[] = {all[4], all[5], all[6], all[7]};
        store_pack(static_cast<float*>(item.data[operand]) + first, low);
        store_pack(static_cast<float*>(item.data[operand]) + first + gap, high);
      } else if (format == Format::bfloat16) {
        store_pack(static_cast<bfloat16*>(item.data[operand]) + first, all);
      } else if (format == Format::float16) {
        store_pack(static_cast<half*>(item.data[operand]) + first, all);
      }
    }
  }
};

}  // namespace opkiln
