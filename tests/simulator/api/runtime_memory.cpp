// The runtime API: memory. Addresses say which way a copy goes.
#include <cstdlib>

#include "tests/simulator/api/entry.hpp"

using namespace simulator;

namespace {

u64 number_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return runtime_call(__func__, [&] {
    *pointer = bytes == 0 ? nullptr : reinterpret_cast<void*>(allocate_memory(bytes));
  });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call(__func__, [&] {
    if (pointer != nullptr) {
      free_memory(number_of(pointer));
    }
  });
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t stream) {
  return runtime_call(
      __func__, [&] { *pointer = reinterpret_cast<void*>(allocate_on_stream(bytes, stream)); });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return runtime_call(__func__, [&] { free_on_stream(number_of(pointer), stream); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return runtime_call(__func__, [&] {
    constexpr u64 k_alignment = 4096;
    machine().timeline.check_unsafe_call("an allocation");
    *pointer = std::aligned_alloc(k_alignment, round_up(bytes + 1, k_alignment));
    require(*pointer != nullptr, CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
    machine().memory.pin(*pointer, bytes);
  });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call(__func__, [&] {
    if (pointer != nullptr) {
      free_memory(number_of(pointer));
      std::free(pointer);
    }
  });
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  return runtime_call(__func__, [&] { machine().memory.pin(pointer, bytes); });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return runtime_call(__func__, [&] { free_memory(number_of(pointer)); });
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* pointer, unsigned /*flags*/) {
  return runtime_call(__func__, [&] { *on_device = pointer; });
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return runtime_call(__func__, [&] {
    const Gpu& gpu = Machine::context().gpu;
    *total = gpu.memory_bytes;
    *available = gpu.memory_bytes - machine().memory.bytes_in_use(gpu);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtime_query(__func__, [&] {
    *attributes = {};
    if (const Allocation* allocation = machine().memory.holding(number_of(pointer))) {
      const bool is_pinned = allocation->gpu == nullptr;
      attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = is_pinned ? 0 : allocation->gpu->index;
      attributes->devicePointer = const_cast<void*>(pointer);
      attributes->hostPointer = is_pinned ? attributes->devicePointer : nullptr;
    }
  });
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  return runtime_call(__func__,
                      [&] { copy_and_wait(number_of(target), number_of(source), bytes); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return runtime_call(__func__,
                      [&] { copy_on_stream(number_of(target), number_of(source), bytes, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call(__func__, [&] { fill_on_stream(number_of(target), value, bytes, stream); });
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);
}
