#include "daemon/toolchain/cuda/choice.hpp"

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
std::optional<Arch> best_target(const CudaInstall& toolchain, const GpuWish& wish) {
  for (const bool ptx : {false, true}) {
    if (wish.driver != 0 && wish.driver < oldest_driver(toolchain.version, ptx)) {
      continue;
    }
    for (int capability = wish.arch.capability; capability > 0; --capability) {
      const Arch target{capability, wish.arch.suffix, ptx};
      if (can_build(toolchain, target) && target_serves(target, wish.arch)) {
        return target;
      }
    }
  }
  return std::nullopt;
}

std::string reason_for(const CudaInstall& toolchain, const Arch& target, const GpuWish& wish) {
  const std::string gpu = capability_name(wish.arch.capability);
  std::string reason;
  if (target.capability != wish.arch.capability) {
    reason = fmt::format("it does not know {}, which runs {} for {}", gpu,
                         target.ptx ? "PTX" : "cubins", capability_name(target.capability));
  } else if (target.ptx) {
    reason = wish.arch.ptx ? "PTX was asked for" : "it builds only PTX, which the driver compiles";
  } else {
    reason = fmt::format("it builds cubins for {}", gpu);
  }
  return fmt::format("{}, and drivers from CUDA {} on load its code", reason,
                     cuda_version_name(oldest_driver(toolchain.version, target.ptx)));
}

std::string misfit_of(const CudaInstall& toolchain, const GpuWish& wish) {
  if (const std::optional<Arch> target = best_target(toolchain, {wish.arch, 0})) {
    return fmt::format("its {} needs a driver for CUDA {} or later", target->ptx ? "PTX" : "code",
                       cuda_version_name(oldest_driver(toolchain.version, target->ptx)));
  }
  return fmt::format("it cannot build for {}", target_name(wish.arch));
}

// Of an op's -arch and -gencode only a suffix counts: its code may not build without.
GpuWish with_suffix_from(const Words& flags, GpuWish wish) {
  for (const Flag& flag : parse_flags(flags, Dialect::nvcc)) {
    for (const std::string& word :
         split(flag.effect == Effect::target ? *flag.value : "", "=,[]\"")) {
      const Arch target = parse_target(word).value_or(Arch{});
      if (wish.arch.suffix == 0 && target.suffix != 0 &&
          target_serves({target.capability, target.suffix, true}, wish.arch)) {
        wish.arch.suffix = target.suffix;
      }
    }
  }
  return wish;
}

int first_cuda_with_standard(const std::string& standard) {
  return standard == "c++20" ? 12000 : standard == "c++17" ? 11000 : 0;
}

// Adds a line to `passed_over` for each toolchain that will not do.
std::optional<CudaPlan> choose_among(std::vector<CudaFind> finds, const client::Caller& caller,
                                     const GpuWish& wish, const Words& flags,
                                     std::string& passed_over) {
  const auto pass_over = [&](const CudaInstall& toolchain, const std::string& why) {
    passed_over += fmt::format("\n  {} at {} ({}): {}", toolchain.label(), toolchain.path,
                               toolchain.origin, why);
  };
  const std::string standard = value_of(parse_flags(flags, Dialect::nvcc), "-std");
  std::vector<CudaInstall> fitting;
  for (CudaFind& find : finds) {
    if (!find.problem.empty()) {
      pass_over(find.toolchain, find.problem);
    } else if (!best_target(find.toolchain, wish)) {
      pass_over(find.toolchain, misfit_of(find.toolchain, wish));
    } else if (find.toolchain.version < first_cuda_with_standard(standard)) {
      pass_over(find.toolchain, fmt::format("-std={} needs CUDA {}", standard,
                                            cuda_version_name(first_cuda_with_standard(standard))));
    } else {
      fitting.push_back(std::move(find.toolchain));
    }
  }
  for (CudaPlan& plan : rank_cuda_plans(fitting, wish)) {
    try {
      if (plan.toolchain.compiler == CudaCompiler::nvcc) {
        plan.host_compiler = choose_host_compiler(plan.toolchain, caller, flags);
      }
      return plan;
    } catch (const Error& error) {
      pass_over(plan.toolchain, error.what());
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<CudaPlan> rank_cuda_plans(const std::vector<CudaInstall>& toolchains,
                                      const GpuWish& wish) {
  // A compiler newer than the driver may use what the driver lacks. Ties go to the one nearest to
  // the caller, which its team mates have too, whatever else their machines hold.
  std::multimap<std::tuple<bool, int, int, bool>, CudaPlan, std::greater<>> ranked;
  for (const CudaInstall& toolchain : toolchains) {
    if (const std::optional<Arch> target = best_target(toolchain, wish)) {
      const int min_driver = oldest_driver(toolchain.version, target->ptx);
      ranked.emplace(std::tuple(!target->ptx, wish.driver == 0 ? -min_driver : 0,
                                target->capability, toolchain.version <= wish.driver),
                     CudaPlan{.toolchain = toolchain,
                              .target = target_name(*target),
                              .min_driver = min_driver,
                              .reason = reason_for(toolchain, *target, wish)});
    }
  }
  std::vector<CudaPlan> plans;
  for (auto& [merit, plan] : ranked) {
    plans.push_back(std::move(plan));
  }
  return plans;
}

CudaPlan choose_cuda(const client::Caller& caller, const client::Settings& settings,
                     const GpuWish& wish, std::optional<CudaCompiler> required,
                     const Words& flags) {
  const GpuWish exact = with_suffix_from(flags, wish);
  std::string passed_over;
  for (const CudaCompiler compiler : {CudaCompiler::nvrtc, CudaCompiler::nvcc}) {
    if (required.value_or(compiler) != compiler) {
      continue;
    }
    if (auto plan = choose_among(survey_cuda(caller, settings, compiler, required.has_value()),
                                 caller, exact, flags, passed_over)) {
      return *std::move(plan);
    }
  }
  const bool pinned = !settings.nvrtc.empty() || !settings.nvcc.empty();
  fail("no {} can build for compute capability {}{}.{}\n{}{}",
       required == CudaCompiler::nvcc ? "nvcc, which this op asks for," : "CUDA compiler",
       capability_name(exact.arch.capability),
       wish.driver != 0 ? " and a driver for CUDA " + cuda_version_name(wish.driver) : "",
       passed_over.empty() ? " None is installed." : passed_over,
       pinned ? "While OPKILN_NVRTC or OPKILN_NVCC is set, no other compiler is looked for.\n" : "",
       cuda_remedy(exact, required.value_or(CudaCompiler::nvrtc)));
}

}  // namespace opkiln::daemon
