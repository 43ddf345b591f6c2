// Functions that callers ask for by name, and those that they only link.
#include "tests/simulator/api/entry.hpp"
#include "tests/simulator/api/jumps.hpp"

using namespace simulator;

namespace {

// A real runtime finds the driver this way. Where it is not replaced, it is to see no GPU.
void* find_entry_point(const std::string& name) {
  if (!replaces_runtime()) {
    return reinterpret_cast<void*>(+[] { return CUDA_ERROR_NO_DEVICE; });
  }
  void* found = own_function(name + "_v2");
  found = found != nullptr ? found : own_function(name);
  return found != nullptr ? found
                          : make_function(code_jumping_to(
                                reinterpret_cast<void*>(refuse_driver_call), name.c_str()));
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* status) {
  *function = find_entry_point(name);
  if (status != nullptr) {
    *status = CU_GET_PROC_ADDRESS_SUCCESS;
  }
  return CUDA_SUCCESS;
}

EXPORT CUresult get_address_before_cuda_12(const char* name,
                                           void** function) asm("cuGetProcAddress");

CUresult get_address_before_cuda_12(const char* name, void** function) {
  return cuGetProcAddress(name, function, 0, 0, nullptr);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = find_entry_point(name);
  if (status != nullptr) {
    *status = cudaDriverEntryPointSuccess;
  }
  return runtime_query(__func__, [] {});
}

#define LACKING(name)                          \
  EXPORT CUresult lacking_##name() asm(#name); \
  CUresult lacking_##name() { return refuse_driver_call(#name); }

// torch, Triton and NVRTC trust that these exist.
LACKING(cuCtxGetLimit)
LACKING(cuCtxSetLimit)
LACKING(cuGetExportTable)
LACKING(cuLinkAddData_v2)
LACKING(cuLinkComplete)
LACKING(cuLinkCreate_v2)
LACKING(cuOccupancyMaxActiveClusters)
LACKING(cuTensorMapEncodeIm2col)
LACKING(cuTensorMapEncodeTiled)

#undef LACKING
