// The helpers of a library that torch 1.11 removed. Its tensors and BLAS calls have no equivalent.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

#include <cstdarg>
#include <cstdio>
#include <string>

// Sources declare `extern THCState* state`, which no library defines now. So no macro reads it.
struct THCState;

#define THCState_getCurrentStream(state) (c10::cuda::getCurrentCUDAStream().stream())
#define THCudaMalloc(state, size) c10::cuda::CUDACachingAllocator::raw_alloc(size)
#define THCudaFree(state, pointer) c10::cuda::CUDACachingAllocator::raw_delete(pointer)
#define THCudaCheck(status) C10_CUDA_CHECK(status)
#define THAssert(condition) TORCH_INTERNAL_ASSERT(condition)
#define THError(...) TORCH_CHECK(false, opkiln_compat::formatted(__VA_ARGS__))
#define THArgCheck(condition, number, ...) \
  TORCH_CHECK(condition, "invalid argument ", number, ": ", opkiln_compat::formatted(__VA_ARGS__))

namespace opkiln_compat {

inline std::string formatted(const char* format, ...) {
  char text[2048];
  va_list values;
  va_start(values, format);
  std::vsnprintf(text, sizeof text, format, values);
  va_end(values);
  return text;
}

}  // namespace opkiln_compat

template <class T>
C10_HOST_DEVICE inline T THCCeilDiv(T count, T step) {
  return (count + step - 1) / step;
}

template <class T>
C10_HOST_DEVICE inline T THCRoundUp(T count, T step) {
  return THCCeilDiv(count, step) * step;
}
