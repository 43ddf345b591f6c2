// The stretches of memory that tensors reach over.
#pragma once

#include <opkiln/op.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace opkiln::python {

// From a tensor's first element to past its last, with any gaps. torch has no negative strides.
inline u64 reach_in_bytes(const Tensor& tensor) {
  i64 last = 0;
  for (i32 axis = 0; axis < tensor.ndim; ++axis) {
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return tensor.numel() == 0 ? 0 : (last + 1) * tensor.dtype.bytes();
}

class Spans {
 public:
  void add(const void* data, u64 bytes) {
    if (const auto begin = reinterpret_cast<std::uintptr_t>(data); bytes != 0) {
      m_spans.push_back({begin, begin + bytes});
    }
  }

  // False if two overlap.
  bool sort() {
    std::ranges::sort(m_spans, {}, &Span::begin);
    const auto overlap = [](Span first, Span second) { return first.end > second.begin; };
    return std::ranges::adjacent_find(m_spans, overlap) == m_spans.end();
  }

  // Once sort() has returned true.
  bool meet(const void* data, u64 bytes) const {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    // Gradients lie anywhere, so the branches of std::lower_bound would be guessed wrong.
    std::size_t last = 0;
    for (std::size_t left = m_spans.size(); left > 1; left -= left / 2) {
      last += (m_spans[last + left / 2].begin < begin + bytes ? 1 : 0) * (left / 2);
    }
    return bytes != 0 && !m_spans.empty() && m_spans[last].begin < begin + bytes &&
           m_spans[last].end > begin;
  }

 private:
  struct Span {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  std::vector<Span> m_spans;
};

}  // namespace opkiln::python
