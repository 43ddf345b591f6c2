// Allocating, copying and filling memory.
#include "tests/simulator/gpu/operations.hpp"

namespace simulator {
namespace {

// Untouched pages cost nothing, which lets benchmarks be rehearsed at full size.
bool touches_data() { return machine().launches != Launches::drop; }

void make_fresh(Range range) {
  if (touches_data()) {
    poison(machine().memory.holding(range.begin)->host(range.begin), range.size());
  }
}

Stream& stream_here(const void* handle) {
  Stream& stream = machine().stream(handle);
  Machine::require_current(stream.context.gpu, "stream");
  call_log().note("stream", reinterpret_cast<u64>(handle));
  return stream;
}

// One end of a copy.
struct Buffer {
  Buffer(u64 address, u64 bytes) : range{address, address + bytes} {
    Memory& memory = machine().memory;
    is_known = memory.holding(address) != nullptr || memory.is_device_address(address);
    const Allocation* allocation =
        is_known ? &memory.require_holding(range, CUDA_ERROR_INVALID_VALUE) : nullptr;
    is_on_device = is_known && allocation->gpu != nullptr;
    host = is_known ? allocation->host(address) : reinterpret_cast<char*>(address);
  }

  Range range;
  bool is_known;  // False for pageable memory.
  bool is_on_device;
  char* host;
};

}  // namespace

u64 allocate_memory(u64 bytes) {
  machine().timeline.check_unsafe_call("an allocation");
  const Range range = machine().memory.allocate(Machine::context().gpu, bytes).range;
  call_log().note("size", bytes);
  make_fresh(range);
  return range.begin;
}

void free_memory(u64 address) {
  Machine& all = machine();
  all.timeline.check_unsafe_call("freeing memory");
  const Allocation* allocation = all.memory.holding(address);
  for (const Gpu& gpu : all.gpus) {
    if (allocation != nullptr && (allocation->gpu == &gpu || allocation->gpu == nullptr)) {
      all.timeline.synchronise(gpu);
    }
  }
  all.memory.release(address);
}

u64 allocate_on_stream(u64 bytes, const void* handle) {
  Stream& stream = stream_here(handle);
  const Range range = machine().memory.allocate(stream.context.gpu, bytes).range;
  call_log().note("size", bytes);
  machine().timeline.submit(stream, {"its allocation", [range] {
                                       make_fresh(range);
                                       return std::vector<Use>{{range, Access::write}};
                                     }});
  return range.begin;
}

void free_on_stream(u64 address, const void* handle) {
  Stream& stream = stream_here(handle);
  const Range range =
      machine().memory.require_holding({address, address + 1}, CUDA_ERROR_INVALID_VALUE).range;
  machine().timeline.submit(
      stream, {"freeing it", [range] { return std::vector<Use>{{range, Access::write}}; }});
  if (!stream.capture) {  // Otherwise the graph keeps it.
    machine().memory.release(address);
  }
}

void copy_on_stream(u64 target, u64 source, u64 bytes, const void* handle) {
  if (bytes == 0) {
    return;
  }
  Timeline& timeline = machine().timeline;
  Stream& stream = machine().stream(handle);
  const bool is_captured = stream.capture != nullptr;
  const auto copy = [=, &timeline, &stream] {
    const Buffer to(target, bytes);
    const Buffer from(source, bytes);
    timeline.deliver_now(from.range);
    timeline.deliver_now(to.range);
    if (to.is_known && !to.is_on_device && !is_captured) {
      timeline.deliver_later(stream, to.host, {from.host, bytes});
    } else if (touches_data() || !to.is_on_device || !from.is_on_device) {
      std::memmove(to.host, from.host, bytes);
    }
    return std::vector<Use>{{from.range, Access::read}, {to.range, Access::write}};
  };
  timeline.submit(stream, {"a copy", copy});
  if (!is_captured && !Buffer(target, bytes).is_known) {
    timeline.reach(stream, true);
  }
}

// As with a real driver, only a copy to the host is sure to be complete afterwards.
void copy_and_wait(u64 target, u64 source, u64 bytes) {
  Stream& legacy = machine().stream(nullptr);
  const bool is_from_device = Buffer(source, bytes).is_on_device;
  if (!is_from_device) {
    machine().timeline.reach(legacy, true);
  }
  copy_on_stream(target, source, bytes, nullptr);
  if (!Buffer(target, bytes).is_on_device || (!is_from_device && Buffer(source, bytes).is_known)) {
    machine().timeline.reach(legacy, true);
  }
}

void fill_on_stream(u64 target, u8 value, u64 bytes, const void* stream) {
  if (bytes == 0) {
    return;
  }
  const auto fill = [=] {
    const Range range{target, target + bytes};
    const Allocation& allocation =
        machine().memory.require_holding(range, CUDA_ERROR_INVALID_VALUE);
    if (touches_data()) {
      std::memset(allocation.host(target), value, bytes);
    }
    return std::vector<Use>{{range, Access::write}};
  };
  machine().timeline.submit(machine().stream(stream), {"a memset", fill});
}

}  // namespace simulator
