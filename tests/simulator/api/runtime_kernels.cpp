// The runtime API: the kernels and variables that nvcc's code registers, and their launches.
#include "tests/simulator/api/entry.hpp"

using namespace simulator;

namespace {

// It is loaded on a GPU when something of it is first used there.
struct Registration {
  const char* image;
  std::map<int, Module> modules;
};

struct Registered {
  Registration* home;
  const char* name;
};

struct PendingLaunch {
  Shape shape;
  void* stream;
};

// By the address of the host's stub or shadow.
std::unordered_map<const void*, Registered>& registry() {
  static auto& all = *new std::unordered_map<const void*, Registered>();
  return all;
}

std::vector<PendingLaunch>& pending_launches() {
  thread_local auto& pending = *new std::vector<PendingLaunch>();
  return pending;
}

void add_to_registry(void* home, const void* on_host, const char* name) {
  const std::lock_guard lock(machine_lock());
  registry()[on_host] = {static_cast<Registration*>(home), name};
}

const Registered& registered(const void* on_host) {
  const auto found = registry().find(on_host);
  require(found != registry().end(), CUDA_ERROR_INVALID_HANDLE, "{} is not registered", on_host);
  return found->second;
}

// The real runtime loads lazily too, and may do so during a capture.
Module& module_of(const Registered& symbol) {
  const Gpu& gpu = Machine::context().gpu;
  return symbol.home->modules.try_emplace(gpu.index, gpu, symbol.home->image, machine().memory)
      .first->second;
}

Kernel& kernel_at(const void* stub) {
  return module_of(registered(stub)).kernel(registered(stub).name);
}

u64 address_in_variable(const void* shadow, size_t offset) {
  return module_of(registered(shadow)).variable(registered(shadow).name).begin + offset;
}

Shape shape_of(dim3 grid, dim3 block, size_t shared_bytes) {
  return {{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, static_cast<u32>(shared_bytes)};
}

// To load each of torch's images would spoil the timings that dropping is for.
void launch_stub(const void* stub, const Shape& shape, cudaStream_t stream, void** arguments) {
  if (machine().launches == Launches::drop) {
    drop_launch(registered(stub).name, shape, stream);
  } else {
    launch_kernel(kernel_at(stub), shape, stream, arguments);
  }
}

}  // namespace

EXPORT void* __cudaRegisterFatBinary(const char* image) { return new Registration{image}; }

EXPORT void __cudaRegisterFatBinaryEnd(void* /*home*/) {}

EXPORT void __cudaUnregisterFatBinary(void* /*home*/) {}

EXPORT void __cudaRegisterFunction(void* home, const void* stub, char*, const char* name) {
  add_to_registry(home, stub, name);
}

EXPORT void __cudaRegisterVar(void* home, const void* shadow, char*, const char* name) {
  add_to_registry(home, shadow, name);
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            void* stream) {
  pending_launches().push_back({shape_of(grid, block, shared_bytes), stream});
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes,
                                              void** stream) {
  const PendingLaunch& last = pending_launches().back();
  *grid = last.shape.grid;
  *block = last.shape.block;
  *shared_bytes = last.shape.dynamic_shared_bytes;
  *stream = last.stream;
  pending_launches().pop_back();
  return cudaSuccess;
}

// A kernel's handle is its stub.
EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return runtime_call(
      __func__, [&] { launch_stub(stub, shape_of(grid, block, shared_bytes), stream, arguments); });
}

EXPORT cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                      size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    Shape shape = shape_of(grid, block, shared_bytes);
    shape.is_cooperative = true;
    launch_stub(stub, shape, stream, arguments);
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return runtime_call(__func__, [&] {
    const Shape shape = shape_of(config->gridDim, config->blockDim, config->dynamicSmemBytes);
    const auto* attributes = reinterpret_cast<const CUlaunchAttribute*>(config->attrs);
    launch_stub(stub, with_attributes(shape, attributes, config->numAttrs), config->stream,
                arguments);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return runtime_call(__func__, [&] {
    const Kernel& kernel = kernel_at(stub);
    *attributes = {};
    attributes->sharedSizeBytes = kernel.facts.static_shared_bytes;
    attributes->maxThreadsPerBlock = kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    attributes->numRegs = kernel.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS);
    attributes->ptxVersion = kernel.attribute(CU_FUNC_ATTRIBUTE_PTX_VERSION);
    attributes->binaryVersion = kernel.attribute(CU_FUNC_ATTRIBUTE_BINARY_VERSION);
    attributes->maxDynamicSharedSizeBytes =
        kernel.attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return runtime_call(__func__, [&] { kernel_at(stub).set_attribute(attribute, value); });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return runtime_call(__func__,
                      [&] { *blocks = kernel_at(stub).resident_blocks(threads, shared_bytes); });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub,
                                                          int threads, size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, threads, shared_bytes,
                                                                0);
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* shadow) {
  return runtime_call(__func__,
                      [&] { *pointer = reinterpret_cast<void*>(address_in_variable(shadow, 0)); });
}

cudaError_t cudaMemcpyToSymbol(const void* shadow, const void* source, size_t bytes, size_t offset,
                               cudaMemcpyKind) {
  return runtime_call(__func__, [&] {
    copy_and_wait(address_in_variable(shadow, offset), reinterpret_cast<u64>(source), bytes);
  });
}

cudaError_t cudaMemcpyFromSymbol(void* target, const void* shadow, size_t bytes, size_t offset,
                                 cudaMemcpyKind) {
  return runtime_call(__func__, [&] {
    copy_and_wait(reinterpret_cast<u64>(target), address_in_variable(shadow, offset), bytes);
  });
}
