// torch cuts its tensors out of large allocations. These hooks give each its own bounds.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/simulator/api/entry.hpp"

namespace simulator {
namespace {

// c10::Allocator::allocate. Its DataPtr is returned in memory, and begins with the address.
using Allocate = u64*(u64* result, void* allocator, size_t bytes);
using Report = void(void* pointer, i64 bytes, size_t allocated, size_t reserved, u16 device);

#define TORCH_REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

constexpr int k_allocate_slot = 2;  // After the two destructors.
constexpr u8 k_torch_cuda = 1;

Allocate* g_torch_allocate = nullptr;

void* find_in_torch(const char* library, const char* symbol) {
  return dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol);
}

// One more byte keeps each tensor from touching the next.
u64* allocate_tensor(u64* result, void* allocator, size_t bytes) {
  g_torch_allocate(result, allocator, bytes == 0 ? 0 : bytes + 1);
  const std::lock_guard lock(machine_lock());
  if (bytes > 0) {
    machine().memory.pieces[*result] = *result + bytes;
    poison(machine().memory.holding(*result)->host(*result), bytes);
  }
  return result;
}

void note_block(u64 address, i64 bytes) {
  const std::lock_guard lock(machine_lock());
  Memory& memory = machine().memory;
  if (bytes < 0) {
    memory.pieces.erase(address);
  } else if (Allocation* segment = memory.holding(address)) {
    segment->is_divided = true;
    memory.pieces[address] = address + bytes;
  }
}

}  // namespace

// The caching allocator calls this, in another library, for each block that it gives or takes back.
EXPORT Report report_memory_usage asm(TORCH_REPORT);

void report_memory_usage(void* pointer, i64 bytes, size_t allocated, size_t reserved, u16 device) {
  static auto* const real = reinterpret_cast<Report*>(find_in_torch("libc10.so", TORCH_REPORT));
  if (static_cast<u8>(device) == k_torch_cuda && g_torch_allocate != nullptr &&
      !is_forked_after_initialising()) {
    note_block(reinterpret_cast<u64>(pointer), bytes);
  }
  real(pointer, bytes, allocated, reserved, device);
}

#undef TORCH_REPORT

// Only the allocator's own method hears the exact size. Returns whether it was found.
EXPORT bool simulatorWatchTorchAllocator() {
  auto* allocator = static_cast<Allocate****>(
      find_in_torch("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"));
  if (allocator == nullptr) {
    return false;
  }
  Allocate** slot = **allocator + k_allocate_slot;
  const u64 page = sysconf(_SC_PAGESIZE);
  if (mprotect(reinterpret_cast<void*>(reinterpret_cast<u64>(slot) / page * page), page,
               PROT_READ | PROT_WRITE) != 0) {
    return false;
  }
  g_torch_allocate = std::exchange(*slot, allocate_tensor);
  return true;
}

}  // namespace simulator
