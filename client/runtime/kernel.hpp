// One kernel that is loaded on one GPU. All of it needs a ContextScope for that GPU.
#pragma once

#include <opkiln/launch.h>

#include "client/runtime/gpu_device.hpp"

namespace opkiln::client {

struct Launch {
  LaunchShape shape;
  LaunchOptions options;
};

class Kernel {
 public:
  Kernel(const GpuDevice& gpu, cuda::Handle module, Function signature);

  const Function& signature() const { return m_signature; }

  // Does nothing for an empty grid.
  void launch(const Launch& launch, cuda::Handle stream, void** arguments) const;

 private:
  std::string fault_in_shape(const LaunchShape& shape) const;
  std::string fault_in_cluster(const Launch& launch) const;
  void require_resident(const LaunchShape& shape) const;
  void launch_clusters(const Launch& launch, cuda::Handle stream, void** arguments) const;

  const GpuDevice& m_gpu;
  Function m_signature;
  cuda::Handle m_handle = nullptr;
  u32 m_static_shared_bytes = 0;
  u32 m_dynamic_shared_limit = 0;
  mutable std::atomic<bool> m_opted_into_shared{false};
};

}  // namespace opkiln::client
