#include "daemon/toolchain/cuda/compatibility.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "client/protocol/arch.hpp"

namespace opkiln::daemon {
namespace {

int first_cuda_with_suffix(char suffix) {
  return suffix == 'a' ? 12000 : suffix == 'f' ? 12090 : 0;
}

// Only for advice. What a compiler builds for is learnt from the compiler.
int first_cuda_for(const Arch& arch) {
  constexpr std::pair<int, int> k_up_to[] = {
      {75, 10020},  {80, 11000},  {86, 11010},  {87, 11040},  {88, 13000},  {90, 11080},
      {101, 12080}, {103, 12090}, {107, 13040}, {110, 13000}, {120, 12080}, {121, 12090}};
  const auto* row = std::ranges::find_if(
      k_up_to, [&](const std::pair<int, int>& entry) { return arch.capability <= entry.first; });
  return std::max(row == std::end(k_up_to) ? 13000 : row->second,
                  first_cuda_with_suffix(arch.suffix));
}

int last_major_for(int capability) {
  return capability < 35 ? 10 : capability < 50 ? 11 : capability < 75 ? 12 : 13;
}

std::string install_command(int major, int first, CudaCompiler compiler) {
  if (compiler == CudaCompiler::nvcc) {
    const int version = major >= 13 ? std::max(first, 13000) : major == 12 ? 12090 : 11080;
    return major >= 11 ? "opkiln toolkit install --cuda " + cuda_version_name(version)
                       : fmt::format("install NVIDIA's CUDA Toolkit {}", major);
  }
  return major >= 13   ? "pip install \"nvidia-cuda-nvrtc==13.*\""
         : major == 10 ? "conda install -c conda-forge cudatoolkit=10.2"
                       : fmt::format("pip install --upgrade nvidia-cuda-nvrtc-cu{}", major);
}

}  // namespace

bool can_build(const CudaInstall& toolchain, const Arch& target) {
  const bool makes_cubins = toolchain.compiler == CudaCompiler::nvcc || toolchain.version >= 11010;
  return std::ranges::count(toolchain.capabilities, target.capability) != 0 &&
         toolchain.version >= first_cuda_with_suffix(target.suffix) && (target.ptx || makes_cubins);
}

int oldest_driver(int version, bool ptx) {
  return ptx || version < 11000 ? version : version / 1000 * 1000;
}

std::string cuda_remedy(const GpuRequest& gpu, CudaCompiler compiler) {
  const int first = first_cuda_for(gpu.arch);
  const int last_major = last_major_for(gpu.arch.capability);
  const std::string needs =
      fmt::format("{} needs CUDA {} or later", target_name(gpu.arch), cuda_version_name(first));
  if (gpu.driver != 0 && gpu.driver < oldest_driver(first, gpu.arch.ptx)) {
    return fmt::format("{}, which this driver cannot load. Update the NVIDIA driver.", needs);
  }
  const int wanted_major = gpu.driver != 0 ? gpu.driver / 1000 : std::max(first / 1000, 11);
  const int major = std::min(wanted_major, last_major);
  if (gpu.arch.ptx && gpu.driver / 1000 == major) {
    return fmt::format("{}, and PTX needs a compiler no newer than the driver. Install CUDA {}'s.",
                       needs, cuda_version_name(gpu.driver));
  }
  return fmt::format("{}{}. To fix this: {}", needs,
                     last_major < 13 ? fmt::format(", up to {}.x", last_major) : "",
                     install_command(major, first, compiler));
}

std::optional<int> rank_device_code(const cache::Requirements& requirements,
                                    const GpuRequest& gpu) {
  const std::optional<Arch> target = parse_target(requirements.gpu_target);
  if (!target || !target_serves(*target, gpu.arch) ||
      (gpu.driver != 0 && requirements.min_driver > gpu.driver)) {
    return std::nullopt;
  }
  // A cubin, then the nearest architecture, then the suffix asked for. Last comes the newest
  // compiler, or with no driver in mind the one that most drivers load.
  const int newness = std::clamp(requirements.min_driver / 10, 0, 9999);
  const int fit = ((target->ptx ? 0 : 1000) + target->capability) * 2 +
                  (target->suffix == gpu.arch.suffix ? 1 : 0);
  return fit * 10000 + (gpu.driver != 0 ? newness : 9999 - newness);
}

}  // namespace opkiln::daemon
