#include <algorithm>

#include "tests/simulator/gpu/module.hpp"

namespace simulator {
namespace {

void check_extents(const char* what, Dim3 extents, Dim3 limits) {
  for (u32 axis = 0; axis < 3; ++axis) {
    require(extents[axis] >= 1 && extents[axis] <= limits[axis], CUDA_ERROR_INVALID_VALUE,
            "{} {} is {}, not from 1 to {}", what, "xyz"[axis], extents[axis], limits[axis]);
  }
}

}  // namespace

Kernel::Kernel(const Module& home, std::string_view symbol, const KernelFacts* assembled,
               const ptx::Function* source)
    : module(home), name(symbol), m_source(source) {
  if (assembled != nullptr) {
    facts = *assembled;
  } else {
    facts.max_threads = source->max_threads;
    try {
      facts.static_shared_bytes = program().static_shared_bytes;
    } catch (const Error&) {
      // A launch reports it, unless that is dropped.
    }
  }
  if (source != nullptr) {
    facts.parameters = lay_out_parameters(*source);
  }
  m_max_dynamic_shared_bytes = k_default_shared_bytes - facts.static_shared_bytes;
}

const Program& Kernel::program() {
  require(m_source != nullptr, CUDA_ERROR_NOT_SUPPORTED,
          "the simulator runs PTX, and this image has only machine code");
  if (!m_program) {
    m_program = decode_kernel(module.syntax, *m_source, module.addresses);
  }
  return *m_program;
}

int Kernel::attribute(int number) const {
  switch (number) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return std::min<u64>(
          facts.max_threads,
          k_registers_in_a_block / round_up(std::max(facts.registers, 1U), 8) / 128 * 128);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return facts.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return 0;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return facts.registers;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
      return module.syntax.target.empty() ? module.target.capability
                                          : std::stoi(module.syntax.target);
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return module.target.is_ptx ? module.gpu.capability : module.target.capability;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return m_max_dynamic_shared_bytes;
    default:
      fail(CUDA_ERROR_INVALID_VALUE, "the simulator has no kernel attribute {}", number);
  }
}

void Kernel::set_attribute(int number, int value) {
  if (number == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    const i64 total = i64{value} + facts.static_shared_bytes;
    require(total <= module.gpu.max_shared_bytes(), CUDA_ERROR_INVALID_VALUE,
            "{} bytes of shared memory exceed the GPU's {}", total, module.gpu.max_shared_bytes());
    m_max_dynamic_shared_bytes = value;
  } else if (number == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    m_allows_large_clusters = value != 0;
  } else {
    require(number == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CUDA_ERROR_INVALID_VALUE,
            "the simulator cannot set kernel attribute {}", number);
  }
}

int Kernel::resident_blocks(u64 threads, u64 dynamic_shared_bytes) const {
  const Gpu& gpu = module.gpu;
  const u64 lanes = round_up(std::max<u64>(threads, 1), k_warp_size);
  const u64 shared = facts.static_shared_bytes + dynamic_shared_bytes +
                     gpu.attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK);
  return std::min<u64>(
      {32, gpu.resident_threads() / lanes,
       k_registers_in_a_block / (round_up(std::max(facts.registers, 1U), 8) * lanes),
       gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) /
           std::max<u64>(shared, 1)});
}

void Kernel::check_cluster(const Shape& shape) const {
  const Dim3 cluster = *shape.cluster;
  require(module.gpu.capability >= 90, CUDA_ERROR_INVALID_VALUE, "this GPU has no clusters");
  const bool fits = cluster.volume() > 0 && cluster.volume() <= (m_allows_large_clusters ? 16 : 8);
  require(fits && shape.grid.x % cluster.x == 0 && shape.grid.y % cluster.y == 0 &&
              shape.grid.z % cluster.z == 0,
          CUDA_ERROR_INVALID_CLUSTER_SIZE, "no cluster of grid {} can be {}", shape.grid.text(),
          cluster.text());
}

void Kernel::check_launch(Shape& shape) const {
  check_extents("grid", shape.grid, k_largest_grid);
  check_extents("block", shape.block, k_largest_block);
  const u64 threads = shape.block.volume();
  require(threads <= facts.max_threads, CUDA_ERROR_INVALID_VALUE,
          "{} threads exceed the kernel's bound of {}", threads, facts.max_threads);
  // Registers are given out by eights, and to four warps at a time.
  require(round_up(facts.registers, 8) * round_up(threads, 128) <= k_registers_in_a_block,
          CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "{} threads cannot have {} registers each", threads,
          facts.registers);
  require(shape.dynamic_shared_bytes <= m_max_dynamic_shared_bytes, CUDA_ERROR_INVALID_VALUE,
          "{} bytes of dynamic shared memory exceed the {} that the kernel has opted in to",
          shape.dynamic_shared_bytes, m_max_dynamic_shared_bytes);
  if (shape.is_cooperative) {
    const u64 most =
        u64{1} * resident_blocks(threads, shape.dynamic_shared_bytes) * module.gpu.multiprocessors;
    require(shape.grid.volume() <= most, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
            "only {} blocks can run at once", most);
  }
  if (m_source != nullptr && m_source->cluster) {
    require(!shape.cluster || shape.cluster == m_source->cluster, CUDA_ERROR_INVALID_CLUSTER_SIZE,
            "the kernel has a cluster shape of its own");
    shape.cluster = m_source->cluster;
  }
  if (shape.cluster) {
    check_cluster(shape);
  }
}

}  // namespace simulator
