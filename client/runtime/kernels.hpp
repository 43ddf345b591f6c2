// An op's kernels, compiled and loaded into each GPU on first use.
#pragma once

#include <span>

#include "client/runtime/gpu_device.hpp"
#include "client/runtime/lazy.hpp"

namespace opkiln::client {

// Needs a ContextScope for its GPU.
class Kernel {
 public:
  Kernel(const GpuDevice& gpu, cuda::Handle module, Function signature);

  const Function& signature() const { return m_signature; }

  // Does nothing for an empty grid.
  void launch(const LaunchShape& shape, cuda::Handle stream, void** arguments) const;

 private:
  void check_shape(const LaunchShape& shape) const;

  Function m_signature;
  cuda::Handle m_handle = nullptr;
  u32 m_static_shared_bytes = 0;
  u32 m_dynamic_shared_limit = 0;
  mutable std::atomic<bool> m_opted_into_shared{false};
};

class Kernels {
 public:
  // Handles of the same code share one. It is never unloaded, since a CUDA graph may still use it.
  static const Kernels& of(const std::string& device_sources);

  // Needs a ContextScope for `gpu`.
  const Kernel& find(const GpuDevice& gpu, std::string_view name, const Requester& requester) const;

 private:
  struct Module {
    cuda::Handle handle;
    std::vector<Function> kernels;
  };

  struct OnGpu {
    Lazy<Module> non_templates;
    LazyMap<Kernel> by_name;
  };

  explicit Kernels(std::string device_sources) : m_device_sources(std::move(device_sources)) {}

  Module load(const GpuDevice& gpu, std::string_view instantiation,
              const Requester& requester) const;

  std::string m_device_sources;
  std::array<Lazy<OnGpu>, k_max_gpus> m_gpus;
};

inline bool is_instantiation(std::string_view name) { return name.find('<') != name.npos; }

}  // namespace opkiln::client
