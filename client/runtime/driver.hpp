// The part of the CUDA driver API that we use, opened at run time.
#pragma once

#include <opkiln/op.h>

#include <array>
#include <cstddef>

namespace opkiln::client::cuda {

using Result = int;
using Ordinal = int;
using Handle = void*;  // A context, module, function, stream or event.
using Address = unsigned long long;

// What a block may use without opting into more.
constexpr int k_default_shared_bytes = 48 * 1024;

enum class Attribute : int {
  multiprocessors = 16,
  max_threads_per_multiprocessor = 39,
  capability_major = 75,
  capability_minor = 76,
  max_shared_bytes_opt_in = 97,
  memory_pools_supported = 115,
};

enum class KernelAttribute : int {
  static_shared_bytes = 1,
  max_dynamic_shared_bytes = 8,
  allows_large_clusters = 14,
};

// CUlaunchAttribute.
struct LaunchAttribute {
  enum Id : int { k_cooperative = 2, k_cluster = 4 } id;
  alignas(8) std::array<unsigned, 16> value;
};

// CUlaunchConfig.
struct LaunchConfig {
  LaunchShape shape;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

[[noreturn]] void fail_for_lack_of(const char* symbol);
[[noreturn]] void fail_call(const char* symbol, Result result);

// A driver function whose failure is thrown as an Error.
template <class... Parameters>
struct DriverFunction {
  const char* symbol;
  Result (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const {
    if (unchecked == nullptr) [[unlikely]] {
      fail_for_lack_of(symbol);
    }
    if (const Result result = unchecked(arguments...); result != 0) [[unlikely]] {
      fail_call(symbol, result);
    }
  }
};

struct Driver {
  DriverFunction<unsigned> init{"cuInit"};
  DriverFunction<int*> get_version{"cuDriverGetVersion"};
  DriverFunction<Result, const char**> get_error_name{"cuGetErrorName"};
  DriverFunction<Result, const char**> get_error_string{"cuGetErrorString"};
  DriverFunction<int*> device_get_count{"cuDeviceGetCount"};
  DriverFunction<Ordinal*, int> device_get{"cuDeviceGet"};
  DriverFunction<char*, int, Ordinal> device_get_name{"cuDeviceGetName"};
  DriverFunction<int*, Attribute, Ordinal> device_get_attribute{"cuDeviceGetAttribute"};
  DriverFunction<Handle*, Ordinal> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  DriverFunction<Handle*> context_get_current{"cuCtxGetCurrent"};
  DriverFunction<Ordinal*> context_get_device{"cuCtxGetDevice"};
  DriverFunction<Handle> context_push{"cuCtxPushCurrent_v2"};
  DriverFunction<Handle*> context_pop{"cuCtxPopCurrent_v2"};
  DriverFunction<Handle*, const void*> module_load{"cuModuleLoadData"};
  DriverFunction<Handle*, Handle, const char*> module_get_function{"cuModuleGetFunction"};
  DriverFunction<int*, KernelAttribute, Handle> kernel_get_attribute{"cuFuncGetAttribute"};
  DriverFunction<Handle, KernelAttribute, int> kernel_set_attribute{"cuFuncSetAttribute"};
  DriverFunction<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**, void**>
      launch{"cuLaunchKernel"};
  DriverFunction<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**>
      launch_cooperative{"cuLaunchCooperativeKernel"};
  DriverFunction<int*, Handle, int, std::size_t> blocks_per_multiprocessor{
      "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  DriverFunction<Address*, std::size_t*, Handle, const char*> module_get_global{
      "cuModuleGetGlobal_v2"};
  DriverFunction<Address, const void*, std::size_t, Handle> copy_to_device{"cuMemcpyHtoDAsync_v2"};
  DriverFunction<void*, Address, std::size_t, Handle> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  DriverFunction<> synchronize{"cuCtxSynchronize"};
  DriverFunction<Handle> stream_synchronize{"cuStreamSynchronize"};
  DriverFunction<Handle, int*> stream_is_capturing{"cuStreamIsCapturing"};
  DriverFunction<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverFunction<Handle*, unsigned> stream_create{"cuStreamCreate"};
  DriverFunction<Handle> stream_destroy{"cuStreamDestroy_v2"};
  DriverFunction<Handle, Handle, unsigned> stream_wait_event{"cuStreamWaitEvent"};
  DriverFunction<Handle*, unsigned> event_create{"cuEventCreate"};
  DriverFunction<Handle, Handle> event_record{"cuEventRecord"};
  DriverFunction<Handle> event_destroy{"cuEventDestroy_v2"};
  // Null before CUDA 11.8, which brought clusters.
  DriverFunction<const LaunchConfig*, Handle, void**, void**> launch_with_attributes{
      "cuLaunchKernelEx"};
  DriverFunction<Address*, std::size_t> allocate{"cuMemAlloc_v2"};
  // These two are null before CUDA 11.2.
  DriverFunction<Address*, std::size_t, Handle> allocate_async{"cuMemAllocAsync"};
  DriverFunction<Address, Handle> free_async{"cuMemFreeAsync"};
  // Null before CUDA 12.4, which brought green contexts.
  DriverFunction<Handle, Handle*> stream_get_green_context{"cuStreamGetGreenCtx"};

  int version() const;
  int attribute(Attribute attribute, Ordinal device) const;
  int capability(Ordinal device) const;
};

// Opens libcuda.so.1, but does not initialise CUDA.
const Driver& driver();

}  // namespace opkiln::client::cuda
