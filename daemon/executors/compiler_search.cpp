#include "daemon/executors/compiler_search.hpp"

#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"

namespace opkiln::daemon {
namespace {

// Those with the same bytes as the sender's $CXX or nvcc's host compiler.
Words similar_host_compilers(const RemoteJob& job, const client::Caller& node) {
  const std::string senders = host_compiler_of(job.unit.toolchain);
  // We cannot override one that is named there, since those variables are in the fingerprint.
  const Words added = with_nvcc_flags(job.caller.environment, {});
  if (senders.empty() ||
      (job.unit.toolchain.cuda && !value_of(parse_flags(added, Dialect::nvcc), "-ccbin").empty())) {
    return {senders};
  }
  Words names{senders, name_of(senders)};
  for (const char* name : {"CXX", "CC", "NVCC_CCBIN", "CUDAHOSTCXX"}) {
    names.push_back(variable(node.environment, name).value_or(senders));
  }
  append(names, {"g++", "c++", "clang++", "gcc", "cc", "clang"});
  for (const std::string& root : installed_tools(node, "gxx-")) {
    append(names, {root + "/bin/g++", root + "/bin/gcc"});
  }
  Words paths;
  for (const std::string& name : names) {
    for (const std::string& path : program_candidates(name, node.environment, "/")) {
      const auto digest = cache::file_digest(path);
      if (digest && digest->hex() == job.host_compiler_digest &&
          std::ranges::count(paths, path) == 0) {
        paths.push_back(path);
      }
    }
  }
  return paths;
}

std::vector<CudaInstall> similar_cuda_compilers(const CudaInstall& senders,
                                                const client::Caller& node) {
  std::vector<CudaInstall> installs{senders};
  for (const auto& [install, problem] :
       find_cuda_compilers(node, client::read_settings(node), senders.compiler, true)) {
    if (problem.empty() && install.version == senders.version && install.path != senders.path) {
      installs.push_back(install);
    }
  }
  return installs;
}

}  // namespace

std::vector<Toolchain> similar_toolchains(const RemoteJob& job, const client::Caller& node) {
  std::vector<Toolchain> toolchains;
  Toolchain toolchain = job.unit.toolchain;
  const std::optional<CudaPlan>& senders = job.unit.toolchain.cuda;
  for (const std::string& host : similar_host_compilers(job, node)) {
    if (!toolchain.command.empty()) {
      toolchain.command[0] = host;
    }
    if (!senders) {
      toolchains.push_back(toolchain);
      continue;
    }
    for (const CudaInstall& install : similar_cuda_compilers(senders->toolchain, node)) {
      toolchain.cuda->toolchain = install;
      toolchain.cuda->host_compiler = host;
      toolchains.push_back(toolchain);
    }
  }
  return toolchains;
}

}  // namespace opkiln::daemon
