#include "base/error.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {
namespace {

// They stand for the release of the headers, which are installed apart from the compiler.
constexpr const char* k_version_headers[] = {"cuda_runtime_api.h", "cuda_fp16.hpp", "cuda_bf16.hpp",
                                             "cub/version.cuh"};

std::string contents_of(const std::string& path) {
  const std::optional<cache::Digest> digest = cache::file_digest(path);
  return digest ? digest->hex() + "\n" : "";
}

}  // namespace

cache::Digest cuda_fingerprint(const CudaPlan& plan, const Environment& environment) {
  const CudaInstall& toolchain = plan.toolchain;
  std::string parts = contents_of(toolchain.path);
  if (parts.empty()) {
    fail("cannot read {} at {}. Check its permissions.", toolchain.label(), toolchain.path);
  }
  if (toolchain.compiler == CudaCompiler::nvrtc) {
    parts += contents_of(toolchain.builtins) + contents_of(nvrtc_libc_dir() + "/opkiln_libc.h");
  } else {
    for (const std::string& path : nvcc_companions(plan, environment)) {
      parts += contents_of(path);
    }
    for (const char* name : k_nvcc_variables) {
      parts += variable(environment, name).value_or("") + '\0';
    }
  }
  for (const std::string& folder : toolchain.include_dirs) {
    for (const char* header : k_version_headers) {
      parts += contents_of(folder + "/" + header);
    }
  }
  return cache::Digest::of(parts);
}

}  // namespace opkiln::daemon
