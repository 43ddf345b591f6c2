#include "client/runtime/kernel.hpp"

#include "base/error.hpp"

namespace opkiln::client {
namespace {

constexpr Dim3 k_largest_grid{0x7fffffff, 65535, 65535};
constexpr Dim3 k_largest_block{1024, 1024, 64};
constexpr u64 k_most_threads = 1024;
constexpr u64 k_largest_portable_cluster = 8;

bool fits(Dim3 size, Dim3 limit) {
  return size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

bool is_empty(Dim3 size) { return size.x == 0 || size.y == 0 || size.z == 0; }

u64 volume(Dim3 size) { return u64{size.x} * size.y * size.z; }

std::string to_text(Dim3 size) { return fmt::format("({}, {}, {})", size.x, size.y, size.z); }

}  // namespace

Kernel::Kernel(const GpuDevice& gpu, cuda::Handle module, Function signature)
    : m_gpu(gpu), m_signature(std::move(signature)) {
  const cuda::Driver& driver = cuda::driver();
  driver.module_get_function(&m_handle, module, m_signature.symbol.c_str());
  int bytes = 0;
  driver.kernel_get_attribute(&bytes, cuda::KernelAttribute::static_shared_bytes, m_handle);
  m_static_shared_bytes = bytes;
  m_dynamic_shared_limit = gpu.properties.max_shared_bytes - bytes;
}

std::string Kernel::fault_in_shape(const LaunchShape& shape) const {
  if (!fits(shape.grid, k_largest_grid)) {
    return fmt::format("grid {} is larger than {}", to_text(shape.grid), to_text(k_largest_grid));
  }
  if (is_empty(shape.block) || !fits(shape.block, k_largest_block) ||
      volume(shape.block) > k_most_threads) {
    return fmt::format("block {} must have 1 to {} threads, and at most {} along z",
                       to_text(shape.block), k_most_threads, k_largest_block.z);
  }
  if (shape.shared_bytes > m_dynamic_shared_limit) {
    return fmt::format(
        "{} bytes of dynamic shared memory are more than the {} that this GPU has for it",
        shape.shared_bytes, m_dynamic_shared_limit);
  }
  return "";
}

std::string Kernel::fault_in_cluster(const Launch& launch) const {
  const Dim3 grid = launch.shape.grid;
  const Dim3 cluster = launch.options.cluster;
  if (m_gpu.target.capability < 90 || cuda::driver().launch_with_attributes.unchecked == nullptr) {
    return "clusters need a GPU of compute capability 9.0 or later. Leave out the cluster";
  }
  if (is_empty(cluster) || grid.x % cluster.x != 0 || grid.y % cluster.y != 0 ||
      grid.z % cluster.z != 0) {
    return fmt::format("grid {} is not made of whole clusters of {}", to_text(grid),
                       to_text(cluster));
  }
  return "";
}

void Kernel::require_resident(const LaunchShape& shape) const {
  int blocks = 0;
  cuda::driver().blocks_per_multiprocessor(&blocks, m_handle, static_cast<int>(volume(shape.block)),
                                           shape.shared_bytes);
  blocks *= m_gpu.properties.multiprocessors;
  if (volume(shape.grid) > static_cast<u64>(blocks)) {
    throw Error(ErrorKind::value,
                fmt::format("a cooperative grid must fit on the GPU at once, and this GPU holds {} "
                            "such blocks, not {}",
                            blocks, volume(shape.grid)));
  }
}

void Kernel::launch_clusters(const Launch& launch, cuda::Handle stream, void** arguments) const {
  const cuda::Driver& driver = cuda::driver();
  const Dim3 cluster = launch.options.cluster;
  if (volume(cluster) > k_largest_portable_cluster) {
    driver.kernel_set_attribute(m_handle, cuda::KernelAttribute::allows_large_clusters, 1);
  }
  const std::array<cuda::LaunchAttribute, 2> attributes{
      {{cuda::LaunchAttribute::k_cluster, {cluster.x, cluster.y, cluster.z}},
       {cuda::LaunchAttribute::k_cooperative, {1}}}};
  const cuda::LaunchConfig config{launch.shape, stream, attributes.data(),
                                  launch.options.cooperative ? 2U : 1U};
  driver.launch_with_attributes(&config, m_handle, arguments, nullptr);
}

void Kernel::launch(const Launch& launch, cuda::Handle stream, void** arguments) const try {
  const auto& [grid, block, shared_bytes] = launch.shape;
  if (is_empty(grid)) {
    return;
  }
  const bool has_clusters = volume(launch.options.cluster) != 1;
  std::string fault = fault_in_shape(launch.shape);
  fault = fault.empty() && has_clusters ? fault_in_cluster(launch) : fault;
  if (!fault.empty()) {
    throw Error(ErrorKind::value, fault);
  }
  const cuda::Driver& driver = cuda::driver();
  if (m_static_shared_bytes + shared_bytes > cuda::k_default_shared_bytes &&
      !m_opted_into_shared.load()) {
    driver.kernel_set_attribute(m_handle, cuda::KernelAttribute::max_dynamic_shared_bytes,
                                static_cast<int>(m_dynamic_shared_limit));
    m_opted_into_shared.store(true);
  }
  if (launch.options.cooperative) {
    require_resident(launch.shape);
  }
  if (has_clusters) {
    launch_clusters(launch, stream, arguments);
  } else if (launch.options.cooperative) {
    driver.launch_cooperative(m_handle, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                              shared_bytes, stream, arguments);
  } else {
    driver.launch(m_handle, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes, stream,
                  arguments, nullptr);
  }
} catch (const Error& error) {
  throw Error(error.kind(), fmt::format("cannot launch {}: {}", m_signature.name, error.what()));
}

}  // namespace opkiln::client
