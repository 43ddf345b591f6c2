// The fast kernels hold a row in registers, so that each element crosses the memory bus once.
//
// T is the type of the activations and W that of the parameters. A thread owns `Packs` packs of N
// elements in each row; N is 1 where rows are not aligned. `Threads` bounds the block, and thereby
// the registers. Packs past the row's end read as zero, which spares the arithmetic any branches.
#pragma once

#include "block.cuh"

namespace opkiln {
namespace rowwise {

// Left alone, the compiler keeps 16-bit values widened from one pass to the next, and eight packs
// would spill. Mixing in a zero that it cannot foresee makes it widen them again.
template <class T, int Packs>
OPKILN_DEVICE void keep_packed(Pack<T, 8, true> (&packs)[Packs], u32 zero) {
#pragma unroll
  for (int i = 0; i < 4 * Packs; ++i) {
    packs[i / 4].pairs[i % 4] ^= zero;
  }
}

template <class Packs>
OPKILN_DEVICE void keep_packed(Packs& /*packs*/, u32 /*zero*/) {}

// A thread's share of a row. Its packs lie a warp apart, so their offsets are constants.
template <int N, int Packs>
class Share {
 public:
  static constexpr int k_stride = k_warp_size * N;

  // `thread` counts the threads of the row.
  OPKILN_DEVICE Share(int width, u32 thread)
      : m_first((thread / k_warp_size * k_warp_size * Packs + thread % k_warp_size) * N),
        m_remaining(width - m_first) {}

  OPKILN_DEVICE bool has(int pack) const { return pack * k_stride < m_remaining; }

  OPKILN_DEVICE int column(int pack) const { return m_first + pack * k_stride; }

  template <class T>
  OPKILN_DEVICE T* at(const Array& array, i64 row_start, int pack) const {
    return static_cast<T*>(array.data) + (row_start + m_first) + pack * k_stride;
  }

  template <class T>
  OPKILN_DEVICE Pack<T, N> load(const Array& array, i64 row_start, int pack,
                                bool is_given = true) const {
    Pack<T, N> values = {};
    if (is_given && has(pack)) {
      values = load_pack<N>(at<T>(array, row_start, pack));
    }
    return values;
  }

  template <class W>
  OPKILN_DEVICE Pack<W, N> load_parameter(const Array& array, int pack, float absent,
                                          i64 start = 0) const {
    float defaults[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      defaults[i] = absent;
    }
    Pack<W, N> values;
    values.assign(defaults);
    if (array.data != nullptr && has(pack)) {
      values = load_pack<N>(at<W>(array, start, pack));
    }
    return values;
  }

  template <class T>
  OPKILN_DEVICE void store(const Array& array, i64 row_start, int pack,
                           const float (&values)[N]) const {
    Pack<T, N> packed;
    packed.assign(values);
    if (has(pack)) {
      *reinterpret_cast<Pack<T, N>*>(at<T>(array, row_start, pack)) = packed;
    }
  }

  template <class T>
  OPKILN_DEVICE void prefetch_row(const Array& array, i64 row_start) const {
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) {
      if (has(pack)) {
        prefetch(at<T>(array, row_start, pack));
      }
    }
  }

 private:
  int m_first;
  int m_remaining;
};

}  // namespace rowwise
}  // namespace opkiln
