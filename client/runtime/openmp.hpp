// The OpenMP runtime that the process has loaded for its own reasons.
#pragma once

namespace opkiln::client {

struct OpenMp {
  // GOMP_parallel, which LLVM's and Intel's runtimes have too. Null if there is no runtime.
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  bool is_torchs = false;
};

// Looks again whenever libraries were loaded, until it has found torch's.
OpenMp find_openmp();

}  // namespace opkiln::client
