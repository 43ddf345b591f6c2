#include "daemon/toolchain/cuda/toolkits.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "daemon/toolchain/cuda/arch.hpp"

namespace opkiln::daemon {

int torch_cuda_version(const std::string& torch_dir) {
  static FileMemo<int> memo;
  const std::string file = torch_dir + "/version.py";
  return memo.of_files({file}, [&] {
    // As in: cuda: Optional[str] = '12.8'
    const Words parts = split(rest_of_line(head_of_file(file, 4096), "\ncuda"), "'\"");
    return parts.size() < 2 ? 0 : parse_cuda_version(parts[1]);
  });
}

std::string gap_in_toolkit(const CudaInstall& nvcc, const client::Caller& caller) {
  const std::string home = toolkit_home(nvcc);
  if (nvcc.include_dirs.empty() || nvcc.include_dirs.front() != home + "/include") {
    return "it has no include folder of its version";
  }
  const Words folders{"lib64", "lib", "lib/" + caller.cpu.architecture + "-linux-gnu"};
  const auto has_runtime = [&](const std::string& folder) {
    return !real_path(fmt::format("{}/{}/libcudart.so", home, folder)).empty();
  };
  return std::ranges::any_of(folders, has_runtime) ? "" : "it has no libcudart.so";
}

int fit_to_torch(const CudaInstall& nvcc, int torch_cuda) {
  return nvcc.version == torch_cuda ? 2 : nvcc.version / 1000 == torch_cuda / 1000 ? 1 : 0;
}

std::optional<CudaInstall> nvcc_for_torch(const client::Caller& caller, int torch_cuda,
                                          bool needs_whole_toolkit) {
  std::optional<CudaInstall> best;
  for (auto& [nvcc, problem] : survey_cuda(caller, {}, CudaCompiler::nvcc, true)) {
    const bool is_usable =
        problem.empty() && (!needs_whole_toolkit || gap_in_toolkit(nvcc, caller).empty());
    if (is_usable &&
        fit_to_torch(nvcc, torch_cuda) > (best ? fit_to_torch(*best, torch_cuda) : 0)) {
      best = std::move(nvcc);
    }
  }
  return best;
}

}  // namespace opkiln::daemon
