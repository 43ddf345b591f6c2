// The driver API: memory.
#include "tests/simulator/api/entry.hpp"
#include "tests/simulator/api/since.hpp"

using namespace simulator;

namespace {

u64 on_device(CUdeviceptr address, size_t bytes) {
  machine().memory.require_holding({address, address + bytes}, CUDA_ERROR_INVALID_VALUE);
  return address;
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return driver_call(__func__, [&] { *address = allocate_memory(bytes); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return driver_call(__func__, [&] { free_memory(address); });
}

SINCE(11020, cuMemAllocAsync, CUdeviceptr* address, size_t bytes, CUstream stream) {
  return driver_call("cuMemAllocAsync", [&] { *address = allocate_on_stream(bytes, stream); });
}

SINCE(11020, cuMemFreeAsync, CUdeviceptr address, CUstream stream) {
  return driver_call("cuMemFreeAsync", [&] { free_on_stream(address, stream); });
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return driver_call(__func__, [&] {
    copy_and_wait(on_device(target, bytes), reinterpret_cast<u64>(source), bytes);
  });
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return driver_call(__func__, [&] {
    copy_and_wait(reinterpret_cast<u64>(target), on_device(source, bytes), bytes);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  return driver_call(__func__, [&] {
    copy_on_stream(on_device(target, bytes), reinterpret_cast<u64>(source), bytes, stream);
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return driver_call(__func__, [&] {
    copy_on_stream(reinterpret_cast<u64>(target), on_device(source, bytes), bytes, stream);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return driver_call(__func__, [&] {
    require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CUDA_ERROR_NOT_SUPPORTED,
            "the simulator has no pointer attribute {}", static_cast<int>(attribute));
    *static_cast<CUdeviceptr*>(value) = on_device(address, 1);
  });
}
