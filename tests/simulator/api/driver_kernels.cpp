// The driver API: modules and launches.
#include <fstream>
#include <iterator>

#include "tests/simulator/api/entry.hpp"
#include "tests/simulator/api/since.hpp"

using namespace simulator;

namespace {

void load_module(CUmodule* handle, const void* image) {
  Machine& all = machine();
  const Gpu& gpu = Machine::context().gpu;
  all.timeline.check_unsafe_call("loading a module");
  all.modules.lend(*new Module(gpu, static_cast<const char*>(image), all.memory), handle);
  call_log().note("target", all.modules[*handle].target.name());
}

// The parameters as one buffer, which `extra` may give.
std::string_view packed_parameters(void* const* extra) {
  const char* data = nullptr;
  std::size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    data = extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER ? static_cast<const char*>(extra[1]) : data;
    size = extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE ? load<std::size_t>(extra[1]) : size;
  }
  return {data, size};
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return driver_call(__func__, [&] { load_module(module, image); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return driver_call(__func__, [&] { load_module(module, image); });
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return driver_call(__func__, [&] {
    std::ifstream file(path, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    load_module(module, image.c_str());
  });
}

// Its kernels stay, since a graph may hold them.
CUresult cuModuleUnload(CUmodule module) {
  return driver_call(__func__, [&] { machine().modules.remove(module); });
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  return driver_call(__func__, [&] {
    // With lazy loading, this is when the code reaches the GPU.
    machine().timeline.check_unsafe_call("loading a kernel");
    machine().kernels.lend(machine().modules[module].kernel(name), kernel);
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  return driver_call(__func__, [&] {
    Machine::require_current(machine().modules[module].gpu, "module");
    const Range range = machine().modules[module].variable(name);
    *address = range.begin;
    if (size != nullptr) {
      *size = range.size();
    }
    call_log().note("symbol", name);
    call_log().note("address", range.begin);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  return driver_call(__func__, [&] { *value = machine().kernels[kernel].attribute(attribute); });
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  return driver_call(__func__, [&] { machine().kernels[kernel].set_attribute(attribute, value); });
}

CUresult cuFuncSetCacheConfig(CUfunction kernel, CUfunc_cache /*preference*/) {
  return driver_call(__func__, [&] { machine().kernels.find(kernel); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction kernel, int threads,
                                                     size_t shared_bytes) {
  return driver_call(__func__, [&] {
    *blocks = machine().kernels[kernel].resident_blocks(threads, shared_bytes);
  });
}

CUresult cuLaunchKernel(CUfunction kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 x, u32 y, u32 z,
                        u32 shared_bytes, CUstream stream, void** arguments, void** extra) {
  return driver_call(__func__, [&] {
    launch_kernel(machine().kernels[kernel], {{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes},
                  stream, arguments, packed_parameters(extra));
  });
}

CUresult cuLaunchCooperativeKernel(CUfunction kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 x,
                                   u32 y, u32 z, u32 shared_bytes, CUstream stream,
                                   void** arguments) {
  return driver_call(__func__, [&] {
    const Shape shape{{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, std::nullopt, true};
    launch_kernel(machine().kernels[kernel], shape, stream, arguments);
  });
}

SINCE(11080, cuLaunchKernelEx, const CUlaunchConfig* config, CUfunction kernel, void** arguments,
      void** extra) {
  return driver_call("cuLaunchKernelEx", [&] {
    const Shape shape{{config->gridDimX, config->gridDimY, config->gridDimZ},
                      {config->blockDimX, config->blockDimY, config->blockDimZ},
                      config->sharedMemBytes};
    launch_kernel(machine().kernels[kernel],
                  with_attributes(shape, config->attrs, config->numAttrs), config->hStream,
                  arguments, packed_parameters(extra));
  });
}
