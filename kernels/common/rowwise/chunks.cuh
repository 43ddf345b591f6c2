// Loads and stores for arrays whose type and alignment are known only at run time.
#pragma once

#include "block.cuh"

namespace opkiln {
namespace rowwise {

// The columns that a thread handles at one time: adjacent if the rows are aligned for packs, else
// interleaved with the other threads' so that accesses still coalesce.
struct Columns {
  int first;
  int step;
  int width;

  static OPKILN_DEVICE Columns from(int start, int width, bool aligned) {
    return {start + int(threadIdx.x) * (aligned ? k_chunk : 1), aligned ? 0 : int(blockDim.x),
            width};
  }

  OPKILN_DEVICE bool adjacent() const { return step == 0; }
  OPKILN_DEVICE int operator[](int i) const { return first + i * step; }
  OPKILN_DEVICE bool has(int i) const { return (*this)[i] < width; }
  OPKILN_DEVICE int number(int i) const { return first + i * (adjacent() ? 1 : step); }
};

template <class Real>
struct Chunk {
  Real values[k_chunk];

  OPKILN_DEVICE Real& operator[](int i) { return values[i]; }
  OPKILN_DEVICE Real operator[](int i) const { return values[i]; }
};

template <class T, class Real>
OPKILN_DEVICE void load_as(const void* data, i64 row_start, Columns columns, Chunk<Real>& chunk) {
  const T* const row = static_cast<const T*>(data) + row_start;
  if (columns.adjacent()) {
    const Pack<T, k_chunk> pack = load_pack<k_chunk>(row + columns.first);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      chunk[i] = pack[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      const Real value = load_pack<1>(row + (columns.has(i) ? columns[i] : columns.first))[0];
      chunk[i] = columns.has(i) ? value : chunk[i];
    }
  }
}

template <class T, class Real>
OPKILN_DEVICE void store_as(void* data, i64 row_start, Columns columns, const Chunk<Real>& chunk) {
  T* const row = static_cast<T*>(data) + row_start;
  Widened<T> values[k_chunk];
#pragma unroll
  for (int i = 0; i < k_chunk; ++i) {
    values[i] = chunk[i];
  }
  if (columns.adjacent()) {
    store_pack(row + columns.first, values);
  } else {
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      const Widened<T> value[1] = {values[i]};
      if (columns.has(i)) {
        store_pack(row + columns[i], value);
      }
    }
  }
}

// Real is double whenever an array is. Both functions stay out of line to keep compiles short.
template <class Real>
__device__ __noinline__ Chunk<Real> load(Array array, i64 row_start, Columns columns, Real absent) {
  Chunk<Real> chunk;
#pragma unroll
  for (int i = 0; i < k_chunk; ++i) {
    chunk[i] = absent;
  }
  if (array.data == nullptr || !columns.has(0)) {
    return chunk;
  }
  if (array.type == Type::float16) {
    load_as<half>(array.data, row_start, columns, chunk);
  } else if (array.type == Type::bfloat16) {
    load_as<bfloat16>(array.data, row_start, columns, chunk);
  } else if (array.type == Type::float32) {
    load_as<float>(array.data, row_start, columns, chunk);
  } else {
    load_as<Real>(array.data, row_start, columns, chunk);
  }
  return chunk;
}

template <class Real>
__device__ __noinline__ void store(Array array, i64 row_start, Columns columns, Chunk<Real> chunk) {
  if (!columns.has(0)) {
    return;
  }
  if (array.type == Type::float16) {
    store_as<half>(array.data, row_start, columns, chunk);
  } else if (array.type == Type::bfloat16) {
    store_as<bfloat16>(array.data, row_start, columns, chunk);
  } else if (array.type == Type::float32) {
    store_as<float>(array.data, row_start, columns, chunk);
  } else {
    store_as<Real>(array.data, row_start, columns, chunk);
  }
}

// Statistics are float32 or float64.
template <class Real>
OPKILN_DEVICE Real load_statistic(Array array, i64 row) {
  return array.type == Type::float32 ? static_cast<const float*>(array.data)[row]
                                     : static_cast<const Real*>(array.data)[row];
}

template <class Real>
OPKILN_DEVICE void store_element(Array array, i64 index, Real value) {
  const float narrow = value;
  if (array.data == nullptr) {
    return;
  }
  if (array.type == Type::float16) {
    static_cast<half*>(array.data)[index] = from_float<half>(narrow);
  } else if (array.type == Type::bfloat16) {
    static_cast<bfloat16*>(array.data)[index] = from_float<bfloat16>(narrow);
  } else if (array.type == Type::float32) {
    static_cast<float*>(array.data)[index] = narrow;
  } else {
    static_cast<Real*>(array.data)[index] = value;
  }
}

}  // namespace rowwise
}  // namespace opkiln
