// The runtime API of CUDA 13: errors and devices.
#include "tests/simulator/api/entry.hpp"

using namespace simulator;

cudaError_t cudaGetLastError() { return std::exchange(last_runtime_error(), cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_runtime_error(); }

const char* cudaGetErrorName(cudaError_t code) {
  return error_name(code) != nullptr ? error_name(code) : "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t code) { return error_reason(code); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime_query(__func__, [&] { *count = static_cast<int>(machine().gpus.size()); });
}

cudaError_t cudaGetDevice(int* device) {
  // torch asks this all the time, so it goes unlogged and takes no lock.
  if (!Machine::context_stack().empty() && !is_forked_after_initialising()) {
    *device = Machine::context().gpu.index;
    return cudaSuccess;
  }
  return runtime_query(__func__, [&] { *device = 0; });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_query(__func__, [&] {
    Context& context = machine().primary_context(device);
    std::vector<Context*>& stack = Machine::context_stack();
    context.is_retained = true;
    (stack.empty() ? stack.emplace_back() : stack.back()) = &context;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return runtime_query(__func__, [&] { *value = machine().gpu(device).attribute(attribute); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_query(__func__, [&] {
    const Gpu& gpu = machine().gpu(device);
    cudaDeviceProp& it = *properties = {};
    gpu.name().copy(it.name, sizeof it.name - 1);
    it.uuid.bytes[0] = static_cast<char>(device + 1);
    it.totalGlobalMem = gpu.memory_bytes;
    it.major = gpu.capability / 10;
    it.minor = gpu.capability % 10;
    for (u32 axis = 0; axis < 3; ++axis) {
      it.maxThreadsDim[axis] = static_cast<int>(k_largest_block[axis]);
      it.maxGridSize[axis] = static_cast<int>(k_largest_grid[axis]);
    }
    it.warpSize = gpu.attribute(cudaDevAttrWarpSize);
    it.maxThreadsPerBlock = gpu.attribute(cudaDevAttrMaxThreadsPerBlock);
    it.multiProcessorCount = gpu.multiprocessors;
    it.maxThreadsPerMultiProcessor = gpu.resident_threads();
    it.maxBlocksPerMultiProcessor = gpu.attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    it.regsPerBlock = it.regsPerMultiprocessor = k_registers_in_a_block;
    it.sharedMemPerBlock = k_default_shared_bytes;
    it.sharedMemPerBlockOptin = gpu.max_shared_bytes();
    it.sharedMemPerMultiprocessor = gpu.attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    it.reservedSharedMemPerBlock = gpu.attribute(cudaDevAttrReservedSharedMemoryPerBlock);
    it.l2CacheSize = gpu.attribute(cudaDevAttrL2CacheSize);
    it.memoryBusWidth = gpu.attribute(cudaDevAttrGlobalMemoryBusWidth);
    it.clusterLaunch = gpu.attribute(cudaDevAttrClusterLaunch);
    it.unifiedAddressing = it.canMapHostMemory = it.cooperativeLaunch = 1;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
  return runtime_query(__func__, [&] { *can_access = 0; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_query(__func__, [&] {
    *least = 0;
    *greatest = -5;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [] { machine().timeline.synchronise(Machine::context().gpu); });
}
