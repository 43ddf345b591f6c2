// The fast kernels hold a row in registers, so that each element crosses the memory bus once.
//
// T is the type of the input, Y that of the output and W that of the parameters. A thread owns
// `Packs` packs of N elements in each row; N is 1 where rows are not aligned. `Threads` bounds the
// block, and thereby the registers. Packs past the row's end read as zero, which spares the
// arithmetic any branches.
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

  OPKILN_DEVICE Share or_none(bool has_any) const {
    Share share = *this;
    share.m_remaining = has_any ? m_remaining : 0;
    return share;
  }

 private:
  int m_first;
  int m_remaining;
};

// A share in the memory of one array. Its address is worked out once, for all packs.
template <class T, int N, int Packs>
class Slice : public Share<N, Packs> {
 public:
  using Share<N, Packs>::has;

  OPKILN_DEVICE Slice(const Share<N, Packs>& share, T* data)
      : Share<N, Packs>(share), m_data(data) {}

  OPKILN_DEVICE Pack<T, N> load(int pack, Pack<T, N> absent = {}) const {
    if (has(pack)) {
      absent = load_pack<N>(at(pack));
    }
    return absent;
  }

  OPKILN_DEVICE Pack<T, N> load_or_ones(int pack) const {
    float ones[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      ones[i] = 1;
    }
    Pack<T, N> absent;
    absent.assign(ones);
    return load(pack, absent);
  }

  OPKILN_DEVICE void store(int pack, const Pack<T, N>& values) const {
    if (has(pack)) {
      *reinterpret_cast<Pack<T, N>*>(at(pack)) = values;
    }
  }

  OPKILN_DEVICE void store(int pack, const float (&values)[N]) const {
    Pack<T, N> packed;
    packed.assign(values);
    store(pack, packed);
  }

  OPKILN_DEVICE void prefetch() const {
#pragma unroll
    for (int pack = 0; pack < Packs && has(pack); ++pack) {
      opkiln::prefetch(at(pack));
    }
  }

 private:
  OPKILN_DEVICE T* at(int pack) const { return m_data + pack * Share<N, Packs>::k_stride; }

  T* m_data;
};

template <class T, int N, int Packs>
OPKILN_DEVICE Slice<T, N, Packs> slice(const Share<N, Packs>& share, const Array& array,
                                       i64 row_start) {
  return {share, static_cast<T*>(array.data) + (row_start + share.column(0))};
}

// It has no packs if the caller left that array out.
template <class T, int N, int Packs>
OPKILN_DEVICE Slice<T, N, Packs> optional_slice(const Share<N, Packs>& share, const Array& array,
                                                i64 row_start) {
  const bool is_given = array.data != nullptr;
  const i64 first = is_given ? row_start + share.column(0) : 0;
  return {share.or_none(is_given), static_cast<T*>(array.data) + first};
}

}  // namespace rowwise
}  // namespace opkiln
