// Cooperative and cluster launches from an op's host code. Like op.h, all of this is ABI.
#pragma once

#include <opkiln/op.h>

namespace opkiln {

#if !defined(__CUDACC__) && !defined(__CUDA__)

struct LaunchOptions {
  bool cooperative = false;  // All blocks run at once, as grid.sync() needs.
  Dim3 cluster;              // In blocks.
};

// What a Context is if its `size` has room for it.
struct LaunchContext : Context {
  bool (*launch_with_fn)(const Context*, const char* kernel, const LaunchShape* shape,
                         const LaunchOptions* options, const void* const* arguments,
                         const u32* sizes, i32 count);
};

// As Context::launch, with options.
template <class... Arguments>
bool launch(const Context& context, const char* kernel, const LaunchShape& shape,
            const LaunchOptions& options, const Arguments&... arguments) {
  if (context.size < sizeof(LaunchContext)) {
    context.fail(Failure::runtime, "launch options need a newer opkiln");
    return false;
  }
  const void* const addresses[] = {static_cast<const void*>(&arguments)..., nullptr};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the size of a pointer argument is meant.
  const u32 sizes[] = {static_cast<u32>(sizeof(Arguments))..., 0};
  return static_cast<const LaunchContext&>(context).launch_with_fn(
      &context, kernel, &shape, &options, addresses, sizes, sizeof...(Arguments));
}

#endif

}  // namespace opkiln
