#include "tests/simulator/gpu/gpus.hpp"

#include <cmath>
#include <cstdlib>

#include "tests/simulator/gpu/settings.hpp"

namespace simulator {
namespace {

// The value of the newest capability in the table that is not newer than the GPU's.
int look_up_limit(std::initializer_list<std::pair<int, int>> table, int capability) {
  int value = 0;
  for (const auto& [since, limit] : table) {
    value = since <= capability ? limit : value;
  }
  return value;
}

}  // namespace

std::string Gpu::name() const {
  return fmt::format("Simulated GPU {}.{}", capability / 10, capability % 10);
}

int Gpu::max_shared_bytes() const {
  return 1024 * look_up_limit({{0, 48},
                               {70, 96},
                               {75, 64},
                               {80, 163},
                               {86, 99},
                               {87, 163},
                               {89, 99},
                               {90, 227},
                               {120, 99}},
                              capability);
}

int Gpu::resident_threads() const {
  return look_up_limit({{0, 2048}, {75, 1024}, {80, 2048}, {86, 1536}, {90, 2048}, {110, 1536}},
                       capability);
}

int Gpu::attribute(int number) const {
  switch (number) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return k_largest_block[number - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return k_largest_grid[number - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return k_default_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return max_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return max_shared_bytes() + attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK);
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
      return capability >= 80 ? 1024 : 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return k_registers_in_a_block;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return resident_threads();
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return capability % 10;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 1'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 4096;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
      return 1;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
      return capability >= 90 ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      require(driver_version() >= 11020, CUDA_ERROR_INVALID_VALUE, "the driver has no pools");
      return 1;
    default:
      require(number > 0 && number < CU_DEVICE_ATTRIBUTE_MAX, CUDA_ERROR_INVALID_VALUE,
              "there is no device attribute {}", number);
      return 0;
  }
}

std::vector<Gpu> visible_gpus() {
  const std::vector<std::string> installed = comma_separated(setting("SIMULATOR_GPUS", "9.0,8.6"));
  std::vector<std::string> visible = installed;
  if (const char* selection = std::getenv("CUDA_VISIBLE_DEVICES")) {
    visible.clear();
    for (const std::string& entry : comma_separated(selection)) {
      if (entry.empty() || entry.find_first_not_of("0123456789") != entry.npos ||
          std::stoul(entry) >= installed.size()) {
        break;
      }
      visible.push_back(installed[std::stoul(entry)]);
    }
  }
  std::vector<Gpu> gpus;
  for (const std::string& capability : visible) {
    gpus.push_back({.index = static_cast<int>(gpus.size()),
                    .capability = 10 * std::stoi(capability) + (capability.back() - '0'),
                    // Few, so that small inputs already go round a grid-stride loop.
                    .multiprocessors = std::stoi(setting("SIMULATOR_MULTIPROCESSORS", "4")),
                    .memory_bytes = std::stoul(setting("SIMULATOR_MEMORY_GIB", "4")) << 30});
  }
  return gpus;
}

std::string Target::name() const {
  return fmt::format("{}_{}{}", is_ptx ? "compute" : "sm", capability,
                     std::string(suffix == '\0' ? 0 : 1, suffix));
}

bool Target::runs_on(const Gpu& gpu) const {
  if (suffix == 'a') {
    return capability == gpu.capability;
  }
  const bool is_portable = is_ptx && suffix == '\0';
  return capability <= gpu.capability && (is_portable || capability / 10 == gpu.capability / 10);
}

void Target::require_loadable(const Gpu& gpu) const {
  require(least_driver <= driver_version(),
          is_ptx ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION : CUDA_ERROR_INVALID_IMAGE,
          "the image needs driver {}, and this is {}", least_driver, driver_version());
  require(runs_on(gpu), is_ptx ? CUDA_ERROR_INVALID_PTX : CUDA_ERROR_NO_BINARY_FOR_GPU,
          "code for {} does not run on {}", name(), gpu.name());
}

}  // namespace simulator
