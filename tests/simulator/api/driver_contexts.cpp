// The driver API: errors, devices and contexts.
#include "tests/simulator/api/entry.hpp"
#include "tests/simulator/api/since.hpp"

using namespace simulator;

CUresult cuInit(unsigned /*flags*/) {
  return driver_call(__func__, [] { initialise_machine(); });
}

CUresult cuDriverGetVersion(int* version) {
  return driver_call(__func__, [&] { *version = driver_version(); });
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = error_name(code);
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = error_reason(code);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return driver_call(__func__, [&] { *count = static_cast<int>(machine().gpus.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return driver_call(__func__, [&] { *device = machine().gpu(index).index; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return driver_call(
      __func__, [&] { std::snprintf(name, size, "%s", machine().gpu(device).name().c_str()); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return driver_call(__func__, [&] { *value = machine().gpu(device).attribute(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call(__func__, [&] {
    machine().primary_context(device).is_retained = true;
    machine().contexts.lend(machine().primary_context(device), context);
    call_log().note("retained", device);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return driver_call(__func__, [&] { machine().gpu(device); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return driver_call(__func__, [&] {
    *flags = 0;
    *is_active = machine().primary_context(device).is_retained ? 1 : 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call(__func__, [&] {
    Machine& all = machine();
    *context = nullptr;
    if (!Machine::context_stack().empty()) {
      all.contexts.lend(Machine::context(), context);
    }
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call(__func__, [&] {
    std::vector<Context*>& stack = Machine::context_stack();
    stack.resize(stack.empty() ? 0 : stack.size() - 1);
    if (context != nullptr) {
      stack.push_back(&machine().contexts[context]);
    }
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driver_call(__func__,
                     [&] { Machine::context_stack().push_back(&machine().contexts[context]); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return driver_call(__func__, [&] {
    CUcontext unwanted = nullptr;
    machine().contexts.lend(Machine::context(), context != nullptr ? context : &unwanted);
    Machine::context_stack().pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return driver_call(__func__, [&] { *device = Machine::context().gpu.index; });
}

CUresult cuCtxSynchronize() {
  return driver_call(__func__, [] { machine().timeline.synchronise(Machine::context().gpu); });
}

// It ignores the resources, and may use the whole GPU.
SINCE(12040, cuGreenCtxCreate, CUgreenCtx* context, CUdevResourceDesc, CUdevice device, unsigned) {
  return driver_call("cuGreenCtxCreate", [&] {
    machine().contexts.lend(machine().add_context(machine().gpu(device), true), context);
  });
}

SINCE(12040, cuCtxFromGreenCtx, CUcontext* context, CUgreenCtx green) {
  return driver_call("cuCtxFromGreenCtx",
                     [&] { machine().contexts.lend(machine().contexts[green], context); });
}

SINCE(12040, cuStreamGetGreenCtx, CUstream stream, CUgreenCtx* green) {
  return driver_call("cuStreamGetGreenCtx", [&] {
    const Context& context = machine().stream(stream).context;
    *green =
        context.is_green ? reinterpret_cast<CUgreenCtx>(const_cast<Context*>(&context)) : nullptr;
  });
}
