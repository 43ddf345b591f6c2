// What CUB 3, which came with CUDA 13, leaves to other libraries.
#pragma once

#include <cub/version.cuh>

// With an older CUB a name is missing for another reason, which the compiler's error then shows.
#if CUB_MAJOR_VERSION >= 3

#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/config.cuh>
#include <cuda/functional>
#include <cuda/ptx>
#include <cuda/std/functional>

CUB_NAMESPACE_BEGIN

using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
using Equality = ::cuda::std::equal_to<>;
using Inequality = ::cuda::std::not_equal_to<>;

template <class Value, class Offset = ptrdiff_t>
using CountingInputIterator = THRUST_NS_QUALIFIER::counting_iterator<Value>;

template <class Value, class Offset = ptrdiff_t>
using ConstantInputIterator = THRUST_NS_QUALIFIER::constant_iterator<Value>;

template <class Value, class Function, class Input, class Offset = ptrdiff_t>
using TransformInputIterator =
    THRUST_NS_QUALIFIER::transform_iterator<Function, Input, Value, Value>;

#ifdef __CUDACC__
__device__ inline unsigned int LaneId() { return ::cuda::ptx::get_sreg_laneid(); }
__device__ inline void CTA_SYNC() { __syncthreads(); }
#endif

CUB_NAMESPACE_END

#endif
