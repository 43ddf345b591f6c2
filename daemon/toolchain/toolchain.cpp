#include "daemon/toolchain/toolchain.hpp"

#include "daemon/toolchain/cuda/nvcc_host.hpp"

namespace opkiln::daemon {

cache::Digest Toolchain::probe_again(const Session& session) const {
  return compiler == cache::Compiler::embedded ? probed
         : cuda                                ? cuda_fingerprint(*cuda, session.caller.environment)
                : system_toolchain(session, command, probed_flags, language).probed;
}

Toolchain embedded_toolchain() {
  const std::string label = "embedded Clang 19";
  return {cache::Compiler::embedded, label, cache::Digest::of(label)};
}

Toolchain cuda_toolchain(const Session& session, const CudaPlan& plan) {
  const cache::Digest fingerprint = cuda_fingerprint(plan, session.caller.environment);
  const bool is_nvcc = plan.toolchain.compiler == CudaCompiler::nvcc;
  return {.compiler = is_nvcc ? cache::Compiler::nvcc : cache::Compiler::nvrtc,
          .label = plan.toolchain.label(),
          .fingerprint = fingerprint,
          .cuda = plan,
          .probed = fingerprint};
}

Toolchain nvcc_toolchain(const Session& session, const CudaInstall& nvcc, const Words& flags,
                         const Words& host_flags) {
  CudaPlan chosen{.toolchain = nvcc};
  try {
    chosen.host_compiler = choose_host_compiler(nvcc, session.caller, flags);
  } catch (const Error& error) {
    fail("{} cannot be used: {}.", nvcc.label(), error.what());
  }
  const Toolchain host = system_toolchain(session, {chosen.host_compiler}, host_flags);
  Toolchain result = cuda_toolchain(session, chosen);
  result.fingerprint = cache::Digest::of(result.fingerprint.hex() + host.fingerprint.hex());
  result.roots = host.roots;
  result.command = host.command;
  result.is_clang = host.is_clang;
  return result;
}

}  // namespace opkiln::daemon
