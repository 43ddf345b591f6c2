// One GPU, in the primary context that the frameworks use too.
#pragma once

#include <opkiln/op.h>

#include <atomic>

#include "client/protocol/requests.hpp"
#include "client/runtime/driver.hpp"

namespace opkiln::client {

constexpr int k_max_gpus = 64;

// Memory for drivers that have no stream-ordered allocator. It is kept, and reused on the same
// stream, where later work cannot overtake earlier work.
struct StreamBlock {
  const void* stream;
  cuda::Address address;
  u64 bytes;
  std::atomic<bool> in_use;
  StreamBlock* next;
};

struct GpuDevice {
  int index;
  cuda::Handle context;
  GpuTarget target;
  Gpu properties;
  bool has_async_allocator;
  mutable std::atomic<StreamBlock*> blocks{nullptr};
};

// Initialises CUDA.
const GpuDevice& gpu_device(int index);

// The GPU of this thread's context, else the first.
const GpuDevice& current_gpu_device();

// Makes a GPU's context current, and then restores the thread's own. A green context of that GPU
// stays current, since the caller's other work is on its streams and within its multiprocessors.
class ContextScope {
 public:
  explicit ContextScope(const GpuDevice& gpu);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  // Does the destructor's work, and throws if that fails.
  void close();

 private:
  bool m_pushed = false;
};

// Memory for work that is queued on `stream` while this object lives. Needs a ContextScope.
class StreamMemory {
 public:
  StreamMemory(const GpuDevice& gpu, cuda::Handle stream, u64 bytes);
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory();

  // Does the destructor's work, and throws if that fails.
  void close();

  void* data() const { return reinterpret_cast<void*>(m_address); }

 private:
  cuda::Handle m_stream;
  cuda::Address m_address = 0;
  StreamBlock* m_block = nullptr;
};

}  // namespace opkiln::client
