// Order between streams, and work beside a graph capture. All of it needs a ContextScope.
#pragma once

#include <span>

#include "client/runtime/driver.hpp"

namespace opkiln::client {

// Who goes on to use a call's memory, other than the call's own stream.
struct Followers {
  std::span<const cuda::Handle> streams;
  bool has_unknown_stream = false;  // Only a wait on the host orders that one.
};

// Puts the followers' later work after what has been queued on `stream`.
void order_before(const Followers& followers, cuda::Handle stream);

bool is_capturing(cuda::Handle stream);

// Lets this thread load code and allocate memory while a graph is being captured, which would
// otherwise break the capture. What it does is no part of the graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuda::driver().exchange_capture_mode(&m_mode); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cuda::driver().exchange_capture_mode.unchecked(&m_mode); }

 private:
  int m_mode = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the thread's own.
};

// These are complete when they return, and wait for no other work, which a capture would forbid.
void copy_to_gpu(cuda::Address target, const void* source, std::size_t bytes);
void copy_from_gpu(void* target, cuda::Address source, std::size_t bytes);

}  // namespace opkiln::client
