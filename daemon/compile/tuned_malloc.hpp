#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

// nvcc's programs grow their heaps by gigabytes in small steps, and spend much of their time in
// page faults. This has glibc take large steps, in huge pages. Older releases ignore it.
inline Environment with_tuned_malloc(Environment environment) {
  environment.try_emplace("GLIBC_TUNABLES",
                          "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864:"
                          "glibc.malloc.mmap_threshold=33554432");
  return environment;
}

}  // namespace opkiln::daemon
