// What the driver and the runtime both do, in the current context.
#pragma once

#include "tests/simulator/gpu/machine.hpp"

namespace simulator {

// `arguments` points at each parameter's value, or else `packed` holds them all.
void launch_kernel(Kernel& kernel, Shape shape, const void* stream, void* const* arguments,
                   std::string_view packed = {});
// For a kernel that is not even loaded.
void drop_launch(std::string_view name, const Shape& shape, const void* stream);
// The runtime's attributes have the driver's layout.
Shape with_attributes(Shape shape, const CUlaunchAttribute* attributes, unsigned count);

// Its bytes are poison.
u64 allocate_memory(u64 bytes);
void free_memory(u64 address);
u64 allocate_on_stream(u64 bytes, const void* stream);
void free_on_stream(u64 address, const void* stream);

// Each address is of device memory, of pinned memory or of the host's other memory.
void copy_on_stream(u64 target, u64 source, u64 bytes, const void* stream);
void copy_and_wait(u64 target, u64 source, u64 bytes);
void fill_on_stream(u64 target, u8 value, u64 bytes, const void* stream);

template <class Handle>
void create_stream(Handle* handle, unsigned flags, int priority) {
  Stream& stream =
      machine().timeline.add_stream(Machine::context(), (flags & CU_STREAM_NON_BLOCKING) == 0);
  stream.priority = priority;
  machine().streams.lend(stream, handle);
}

CUstreamCaptureStatus capture_status(const void* stream);
void launch_graph(const void* graph, const void* stream);

}  // namespace simulator
