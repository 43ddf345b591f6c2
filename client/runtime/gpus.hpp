// The GPUs that this process can see.
#pragma once

#include <string>
#include <vector>

namespace opkiln::client {

struct GpuInfo {
  std::string name;
  int capability = 0;  // 90 for 9.0.
};

struct GpuReport {
  int driver = 0;             // 12040 for CUDA 12.4; 0 without a driver.
  std::vector<GpuInfo> gpus;  // In the order of their device indices.
  std::string problem;        // Why `gpus` is empty.
};

// Initialises CUDA, so the daemon must never call it. A missing or broken driver is reported, not
// thrown.
GpuReport list_gpus();

}  // namespace opkiln::client
