// The GPU's side of invertible.h.
#pragma once

#include "moments.cuh"
#include "rowwise/chunks.cuh"

namespace opkiln {
namespace norm {

OPKILN_DEVICE bool is_closed(Gate gate) {
  return gate.answer != nullptr && (*gate.answer != 0) != gate.opens_if_invertible;
}

// For one block.
template <class Real>
__global__ void __launch_bounds__(k_streaming_threads) answer(Question question) {
  float failures[1] = {};
  for (int column = 0; column < question.width; column += blockDim.x * k_chunk) {
    const Columns columns = Columns::from(column, question.width, false);
    const Chunk<Real> weight = load<Real>(question.weight, 0, columns, 1);
    const Chunk<Real> bias = load<Real>(question.bias, 0, columns, 0);
#pragma unroll
    for (int i = 0; i < k_chunk; ++i) {
      const Real needed = fabs(bias[i]) * (1 / k_max_error_growth) + question.least_weight;
      failures[0] += fabs(weight[i]) >= needed ? 0 : 1;
    }
  }
  RowMeans<float>{1}(failures);
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    *question.answer = 2 * question.ticket + (failures[0] == 0 ? 1 : 0);
  }
}

}  // namespace norm
}  // namespace opkiln
