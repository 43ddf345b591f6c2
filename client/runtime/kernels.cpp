#include "client/runtime/kernels.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace opkiln::client {
namespace {

constexpr Dim3 k_largest_grid{0x7fffffff, 65535, 65535};
constexpr Dim3 k_largest_block{1024, 1024, 64};
constexpr u64 k_most_threads = 1024;

constinit Immortal<LazyMap<Kernels>> g_kernels;

bool fits(Dim3 size, Dim3 limit) {
  return size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

bool is_empty(Dim3 size) { return size.x == 0 || size.y == 0 || size.z == 0; }

std::string to_text(Dim3 size) { return fmt::format("({}, {}, {})", size.x, size.y, size.z); }

}  // namespace

Kernel::Kernel(const GpuDevice& gpu, cuda::Handle module, Function signature)
    : m_signature(std::move(signature)) {
  const cuda::Driver& driver = cuda::driver();
  driver.module_get_function(&m_handle, module, m_signature.symbol.c_str());
  int bytes = 0;
  driver.kernel_get_attribute(&bytes, cuda::KernelAttribute::static_shared_bytes, m_handle);
  m_static_shared_bytes = bytes;
  m_dynamic_shared_limit = gpu.properties.max_shared_bytes - bytes;
}

void Kernel::check_shape(const LaunchShape& shape) const {
  std::string fault;
  if (!fits(shape.grid, k_largest_grid)) {
    fault = fmt::format("grid {} is larger than {}", to_text(shape.grid), to_text(k_largest_grid));
  } else if (is_empty(shape.block) || !fits(shape.block, k_largest_block) ||
             u64{shape.block.x} * shape.block.y * shape.block.z > k_most_threads) {
    fault = fmt::format("block {} must have 1 to {} threads, and at most {} along z",
                        to_text(shape.block), k_most_threads, k_largest_block.z);
  } else if (shape.shared_bytes > m_dynamic_shared_limit) {
    fault = fmt::format(
        "{} bytes of dynamic shared memory are more than the {} that this GPU has for it",
        shape.shared_bytes, m_dynamic_shared_limit);
  } else {
    return;
  }
  throw Error(ErrorKind::value, fmt::format("cannot launch {}: {}", m_signature.name, fault));
}

void Kernel::launch(const LaunchShape& shape, cuda::Handle stream, void** arguments) const {
  if (is_empty(shape.grid)) {
    return;
  }
  check_shape(shape);
  const cuda::Driver& driver = cuda::driver();
  try {
    if (m_static_shared_bytes + shape.shared_bytes > cuda::k_default_shared_bytes &&
        !m_opted_into_shared.load()) {
      driver.kernel_set_attribute(m_handle, cuda::KernelAttribute::max_dynamic_shared_bytes,
                                  static_cast<int>(m_dynamic_shared_limit));
      m_opted_into_shared.store(true);
    }
    driver.launch(m_handle, shape.grid.x, shape.grid.y, shape.grid.z, shape.block.x, shape.block.y,
                  shape.block.z, shape.shared_bytes, stream, arguments, nullptr);
  } catch (const Error& error) {
    fail("cannot launch {}: {}", m_signature.name, error.what());
  }
}

const Kernels& Kernels::of(const std::string& device_sources) {
  return g_kernels->get(device_sources, [&] { return Kernels(device_sources); });
}

Kernels::Module Kernels::load(const GpuDevice& gpu, std::string_view instantiation,
                              const Requester& requester) const {
  LoadedKernels loaded =
      request_kernels({m_device_sources, std::string(instantiation), gpu.target}, requester);
  cuda::Handle module = nullptr;
  cuda::driver().module_load(&module, loaded.image.data());
  return {module, std::move(loaded.kernels)};
}

const Kernel& Kernels::find(const GpuDevice& gpu, std::string_view name,
                            const Requester& requester) const {
  const OnGpu& loaded = m_gpus[gpu.index].get([] { return OnGpu(); });
  return loaded.by_name.get(name, [&] {
    if (is_instantiation(name)) {
      const Module module = load(gpu, name, requester);
      return Kernel(gpu, module.handle, module.kernels.at(0));
    }
    const Module& module = loaded.non_templates.get([&] { return load(gpu, "", requester); });
    const auto found = std::ranges::find(module.kernels, name, &Function::name);
    if (found == module.kernels.end()) {
      fail(
          "the op has no kernel named '{0}' for this GPU; a template needs its arguments, as in "
          "'{0}<float>'",
          name);
    }
    return Kernel(gpu, module.handle, *found);
  });
}

}  // namespace opkiln::client
