#include "daemon/toolchain/cuda/toolkits.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "daemon/toolchain/cuda/proof.hpp"

namespace opkiln::daemon {
namespace {

Toolkit describe_toolkit(const CudaCandidate& candidate, const client::Caller& caller) {
  Toolkit toolkit{candidate.toolchain, candidate.problem};
  const std::string home = toolkit_home(toolkit.nvcc);
  const auto has = [&](const std::string& name) { return file_stamp(home + name).has_value(); };
  const Words& headers = toolkit.nvcc.include_dirs;
  if (headers.empty() || headers.front() != home + "/include") {
    toolkit.missing = "it has no include folder of its version";
  } else if (!has("/lib64/libcudart.so") && !has("/lib/libcudart.so") &&
             !has("/lib/" + caller.cpu.architecture + "-linux-gnu/libcudart.so")) {
    toolkit.missing = "it has no libcudart.so";
  }
  if (const std::string failure = toolkit_proof_failure(toolkit.nvcc.path, caller);
      toolkit.problem.empty() && !failure.empty()) {
    toolkit.problem = "it cannot compile and link a kernel: " + failure;
  }
  // `opkiln toolkit install` keeps the file "unfinished" while it adds them.
  toolkit.has_libraries = has("/include/cublas_v2.h") && has("/include/cusparse.h") &&
                          has("/include/cusolverDn.h") && !has("/unfinished");
  return toolkit;
}

}  // namespace

int cuda_of(const std::optional<client::TorchBuild>& torch) {
  return torch && !torch->cuda.empty() ? parse_cuda_version(torch->cuda) : 0;
}

std::string torch_default_nvcc(const client::Caller& caller) {
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto home = variable(caller.environment, name)) {
      return caller.program(*home + "/bin/nvcc");
    }
  }
  const std::string on_path = caller.program("nvcc");
  return on_path.empty() ? caller.program("/usr/local/cuda/bin/nvcc") : on_path;
}

std::vector<Toolkit> find_toolkits(const client::Caller& caller, const std::string& nvcc) {
  return transformed(find_cuda_compilers(caller, {.nvcc = nvcc}, CudaCompiler::nvcc, true),
                     [&](auto& candidate) { return describe_toolkit(candidate, caller); });
}

std::optional<Toolkit> choose_toolkit(const client::Caller& caller, const ToolkitRequest& request) {
  const auto toolkit_of = [&](const std::string& nvcc) {
    return nvcc.empty() ? std::nullopt : std::optional(find_toolkits(caller, nvcc).front());
  };
  if (!request.named.empty()) {
    return toolkit_of(request.named);
  }
  if (auto preferred = toolkit_of(request.preferred); preferred && preferred->suits(request.cuda)) {
    return preferred;
  }
  const auto merit = [&](const Toolkit& toolkit) {
    const bool is_whole = toolkit.missing.empty();
    // A script runs the nvcc of another folder, which would prefer its own headers to the view's.
    const bool is_script = head_of_file(toolkit.nvcc.path, 2) == "#!";
    return std::tuple(is_whole, is_whole && toolkit.has_libraries,
                      toolkit.nvcc.version == request.cuda, !is_script);
  };
  std::vector<Toolkit> found = request.cuda == 0 ? std::vector<Toolkit>() : find_toolkits(caller);
  std::erase_if(found, [&](const Toolkit& toolkit) {
    return !toolkit.suits(request.cuda) ||
           (request.is_exact && toolkit.nvcc.version != request.cuda);
  });
  return found.empty() ? toolkit_of(request.fallback) : std::ranges::max(found, {}, merit);
}

std::optional<Toolkit> toolkit_for_builds(const client::Caller& caller) {
  return choose_toolkit(caller, {.cuda = cuda_of(client::find_torch(caller.package_dirs)),
                                 .named = client::read_settings(caller).nvcc,
                                 .fallback = torch_default_nvcc(caller)});
}

}  // namespace opkiln::daemon
