#include "client/runtime/gpu_device.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "base/error.hpp"
#include "client/runtime/lazy.hpp"
#include "client/runtime/streams.hpp"

namespace opkiln::client {
namespace {

constinit Immortal<std::array<Lazy<GpuDevice>, k_max_gpus>> g_gpu_devices;

GpuDevice open_gpu(int index) {
  using enum cuda::Attribute;
  const cuda::Driver& driver = cuda::driver();
  driver.init(0);
  cuda::Ordinal device = 0;
  driver.device_get(&device, index);
  cuda::Handle context = nullptr;
  driver.retain_primary_context(&context, device);
  const GpuTarget target{.capability = driver.capability(device), .driver = driver.version()};
  return {
      .index = index,
      .context = context,
      .target = target,
      .properties = {.capability = target.capability,
                     .multiprocessors = driver.attribute(multiprocessors, device),
                     .max_shared_bytes = std::max(driver.attribute(max_shared_bytes_opt_in, device),
                                                  cuda::k_default_shared_bytes),
                     .max_threads_per_multiprocessor =
                         driver.attribute(max_threads_per_multiprocessor, device)},
      .has_async_allocator = target.driver >= 11020 && driver.allocate_async.unchecked != nullptr &&
                             driver.attribute(memory_pools_supported, device) != 0};
}

// A green context shares the primary one's memory and modules, but has its own default stream.
bool is_in_green_context_of(const GpuDevice& gpu) {
  const cuda::Driver& driver = cuda::driver();
  if (driver.stream_get_green_context.unchecked == nullptr) {
    return false;
  }
  cuda::Ordinal device = 0;
  driver.context_get_device(&device);
  cuda::Handle green = nullptr;
  if (device == gpu.index) {
    driver.stream_get_green_context(nullptr, &green);
  }
  return green != nullptr;
}

// Handles 0 and 1 stand for a different stream in each context, and 2 for one in each thread.
const void* stream_identity(cuda::Handle stream) {
  constexpr std::uintptr_t k_per_thread = 2;
  thread_local const char this_thread = 0;
  const auto number = reinterpret_cast<std::uintptr_t>(stream);
  if (number < k_per_thread) {
    cuda::Handle context = nullptr;
    cuda::driver().context_get_current(&context);
    return context;
  }
  return number == k_per_thread ? &this_thread : static_cast<const void*>(stream);
}

StreamBlock* take_block(const GpuDevice& gpu, cuda::Handle stream, u64 bytes) {
  const void* identity = stream_identity(stream);
  for (StreamBlock* block = gpu.blocks.load(); block != nullptr; block = block->next) {
    if (block->stream == identity && block->bytes >= bytes && !block->in_use.exchange(true)) {
      return block;
    }
  }
  // Rounding keeps a growing workspace from leaving many blocks behind.
  const u64 rounded = std::bit_ceil(bytes);
  cuda::Address address = 0;
  const RelaxedCapture relaxed;
  cuda::driver().allocate(&address, rounded);
  auto* block = new StreamBlock{identity, address, rounded, true, gpu.blocks.load()};
  while (!gpu.blocks.compare_exchange_weak(block->next, block)) {
  }
  return block;
}

}  // namespace

const GpuDevice& gpu_device(int index) {
  if (index < 0 || index >= k_max_gpus) {
    throw Error(ErrorKind::value, fmt::format("there is no device cuda:{}", index));
  }
  return g_gpu_devices.value[index].get([index] { return open_gpu(index); });
}

const GpuDevice& current_gpu_device() {
  const cuda::Driver& driver = cuda::driver();
  driver.init(0);
  cuda::Handle context = nullptr;
  driver.context_get_current(&context);
  cuda::Ordinal device = 0;
  if (context != nullptr) {
    driver.context_get_device(&device);
  }
  return gpu_device(device);
}

ContextScope::ContextScope(const GpuDevice& gpu) {
  const cuda::Driver& driver = cuda::driver();
  cuda::Handle current = nullptr;
  driver.context_get_current(&current);
  if (current != gpu.context && (current == nullptr || !is_in_green_context_of(gpu))) {
    driver.context_push(gpu.context);
    m_pushed = true;
  }
}

void ContextScope::close() {
  if (std::exchange(m_pushed, false)) {
    cuda::Handle popped = nullptr;
    cuda::driver().context_pop(&popped);
  }
}

// The two destructors have work left only while another error is being reported.
ContextScope::~ContextScope() {
  if (m_pushed) {
    cuda::Handle popped = nullptr;
    cuda::driver().context_pop.unchecked(&popped);
  }
}

StreamMemory::StreamMemory(const GpuDevice& gpu, cuda::Handle stream, u64 bytes)
    : m_stream(stream) {
  if (gpu.has_async_allocator) {
    cuda::driver().allocate_async(&m_address, bytes, stream);
  } else {
    m_block = take_block(gpu, stream, bytes);
    m_address = m_block->address;
  }
}

void StreamMemory::close() {
  if (m_block == nullptr) {
    cuda::driver().free_async(std::exchange(m_address, 0), m_stream);
  }
}

StreamMemory::~StreamMemory() {
  if (m_block != nullptr) {
    m_block->in_use.store(false);
  } else if (m_address != 0) {
    cuda::driver().free_async.unchecked(m_address, m_stream);
  }
}

}  // namespace opkiln::client
