#include <map>
#include <tuple>

#include "base/error.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/compatibility.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {
namespace {

// A cubin for the nearest architecture, else PTX for it.
std::optional<Arch> best_target(const CudaInstall& toolchain, const GpuRequest& gpu) {
  for (const bool ptx : {false, true}) {
    if (gpu.driver != 0 && gpu.driver < oldest_driver(toolchain.version, ptx)) {
      continue;
    }
    for (int capability = gpu.arch.capability; capability > 0; --capability) {
      const Arch target{capability, gpu.arch.suffix, ptx};
      if (can_build(toolchain, target) && target_serves(target, gpu.arch)) {
        return target;
      }
    }
  }
  return std::nullopt;
}

std::string reason_for(const CudaInstall& toolchain, const Arch& target, const GpuRequest& gpu) {
  const std::string name = capability_name(gpu.arch.capability);
  std::string reason;
  if (target.capability != gpu.arch.capability) {
    reason = fmt::format("it cannot build for {}, but that GPU runs {} for {}", name,
                         target.ptx ? "PTX" : "cubins", capability_name(target.capability));
  } else if (target.ptx) {
    reason = gpu.arch.ptx ? "PTX was asked for" : "it builds only PTX, which the driver compiles";
  } else {
    reason = fmt::format("it builds cubins for {}", name);
  }
  return fmt::format("{}, and drivers from CUDA {} on load its code", reason,
                     cuda_version_name(oldest_driver(toolchain.version, target.ptx)));
}

std::string why_unsuitable(const CudaInstall& toolchain, const GpuRequest& gpu) {
  if (const std::optional<Arch> target = best_target(toolchain, {gpu.arch, 0})) {
    return fmt::format("its {} needs a driver for CUDA {} or later", target->ptx ? "PTX" : "code",
                       cuda_version_name(oldest_driver(toolchain.version, target->ptx)));
  }
  return fmt::format("it cannot build for {}", target_name(gpu.arch));
}

// Of an op's -arch and -gencode only a suffix counts: its code may not build without.
GpuRequest with_suffix_from(const Words& flags, GpuRequest gpu) {
  for (const Flag& flag : parse_flags(flags, Dialect::nvcc)) {
    for (const std::string& word :
         split(flag.effect == Effect::target ? *flag.value : "", "=,[]\"")) {
      const Arch target = parse_target(word).value_or(Arch{});
      if (gpu.arch.suffix == 0 && target.suffix != 0 &&
          target_serves({target.capability, target.suffix, true}, gpu.arch)) {
        gpu.arch.suffix = target.suffix;
      }
    }
  }
  return gpu;
}

int first_cuda_with_standard(const std::string& standard) {
  return standard == "c++20" ? 12000 : standard == "c++17" ? 11000 : 0;
}

// Adds a line to `skipped` for each toolchain that will not do.
std::optional<CudaPlan> choose_among(std::vector<CudaCandidate> candidates,
                                     const client::Caller& caller, const GpuRequest& gpu,
                                     const Words& flags, std::string& skipped) {
  const auto skip = [&](const CudaInstall& toolchain, const std::string& why) {
    skipped += fmt::format("\n  {} at {} ({}): {}", toolchain.label(), toolchain.path,
                           toolchain.origin, why);
  };
  const std::string standard = value_of(parse_flags(flags, Dialect::nvcc), "-std");
  std::vector<CudaInstall> fitting;
  for (CudaCandidate& candidate : candidates) {
    if (!candidate.problem.empty()) {
      skip(candidate.toolchain, candidate.problem);
    } else if (!best_target(candidate.toolchain, gpu)) {
      skip(candidate.toolchain, why_unsuitable(candidate.toolchain, gpu));
    } else if (candidate.toolchain.version < first_cuda_with_standard(standard)) {
      skip(candidate.toolchain, fmt::format("-std={} needs CUDA {}", standard,
                                            cuda_version_name(first_cuda_with_standard(standard))));
    } else {
      fitting.push_back(std::move(candidate.toolchain));
    }
  }
  for (CudaPlan& plan : rank_cuda_plans(fitting, gpu)) {
    try {
      if (plan.toolchain.compiler == CudaCompiler::nvcc) {
        plan.host_compiler = choose_host_compiler(plan.toolchain, caller, flags);
      }
      return plan;
    } catch (const Error& error) {
      skip(plan.toolchain, error.what());
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<CudaPlan> rank_cuda_plans(const std::vector<CudaInstall>& toolchains,
                                      const GpuRequest& gpu) {
  // A compiler newer than the driver may use what the driver lacks. Ties go to the one nearest to
  // the caller, which its team mates have too, whatever else their machines hold.
  std::multimap<std::tuple<bool, int, int, bool>, CudaPlan, std::greater<>> ranked;
  for (const CudaInstall& toolchain : toolchains) {
    if (const std::optional<Arch> target = best_target(toolchain, gpu)) {
      const int min_driver = oldest_driver(toolchain.version, target->ptx);
      ranked.emplace(std::tuple(!target->ptx, gpu.driver == 0 ? -min_driver : 0, target->capability,
                                toolchain.version <= gpu.driver),
                     CudaPlan{.toolchain = toolchain,
                              .target = target_name(*target),
                              .min_driver = min_driver,
                              .reason = reason_for(toolchain, *target, gpu)});
    }
  }
  return transformed(ranked, [](auto& entry) { return std::move(entry.second); });
}

CudaPlan choose_cuda(const client::Caller& caller, const client::Settings& settings,
                     const GpuRequest& gpu, std::optional<CudaCompiler> required,
                     const Words& flags) {
  const GpuRequest exact = with_suffix_from(flags, gpu);
  std::string skipped;
  for (const CudaCompiler compiler : {CudaCompiler::nvrtc, CudaCompiler::nvcc}) {
    if (required.value_or(compiler) != compiler) {
      continue;
    }
    if (auto plan =
            choose_among(find_cuda_compilers(caller, settings, compiler, required.has_value()),
                         caller, exact, flags, skipped)) {
      return *std::move(plan);
    }
  }
  const bool pinned = !settings.nvrtc.empty() || !settings.nvcc.empty();
  fail("no {} can build for compute capability {}{}.{}\n{}{}",
       required == CudaCompiler::nvcc ? "nvcc, which this op asks for," : "CUDA compiler",
       capability_name(exact.arch.capability),
       gpu.driver != 0 ? " and a driver for CUDA " + cuda_version_name(gpu.driver) : "",
       skipped.empty() ? " None is installed." : skipped,
       pinned ? "While OPKILN_NVRTC or OPKILN_NVCC is set, no other compiler is looked for.\n" : "",
       cuda_remedy(exact, required.value_or(CudaCompiler::nvrtc)));
}

}  // namespace opkiln::daemon
