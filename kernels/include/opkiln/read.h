// Reading a GPU's memory from an op's host code. Like op.h, all of this is ABI.
#pragma once

#include <opkiln/launch.h>

namespace opkiln {

#if !defined(__CUDACC__) && !defined(__CUDA__)

// What a Context is if its `size` has room for it.
struct ReadContext : LaunchContext {
  bool (*read_fn)(const Context*, void* to, const void* from, u64 bytes, const char* refusal);
};

// Copies from the call's device to the host, once the work on `stream` is done. A CUDA graph cannot
// wait, so during a capture it fails with the message `refusal`. On false the failure is recorded.
inline bool copy_to_host(const Context& context, void* to, const void* from, u64 bytes,
                         const char* refusal) {
  if (context.size < sizeof(ReadContext)) {
    context.fail(Failure::runtime, "reading a GPU's memory needs a newer opkiln");
    return false;
  }
  return static_cast<const ReadContext&>(context).read_fn(&context, to, from, bytes, refusal);
}

#endif

}  // namespace opkiln
