#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/protocol/arch.hpp"
#include "client/runtime/gpus.hpp"
#include "daemon/cli/doctor.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

using Json = nlohmann::json;

void add_toolchain(DoctorSection& section, CudaCandidate candidate) {
  const CudaInstall& toolchain = candidate.toolchain;
  const Words capabilities = transformed(toolchain.capabilities, capability_name);
  std::string host_compiler;
  if (toolchain.compiler == CudaCompiler::nvcc && candidate.problem.empty()) {
    try {
      host_compiler = choose_host_compiler(toolchain, section.caller, {});
    } catch (const Error& error) {
      candidate.problem = error.what();
    }
  }
  section.json["toolchains"].push_back({{"name", toolchain.label()},
                                        {"path", toolchain.path},
                                        {"origin", toolchain.origin},
                                        {"capabilities", capabilities},
                                        {"headers", toolchain.include_dirs},
                                        {"host_compiler", host_compiler},
                                        {"problem", candidate.problem}});

  section.rows.emplace_back(toolchain.label(),
                            fmt::format("{} ({})", toolchain.path, toolchain.origin));
  if (!candidate.problem.empty()) {
    section.rows.emplace_back("", "unusable: " + candidate.problem);
    if (toolchain.origin.starts_with("OPKILN_")) {
      section.problems.push_back(fmt::format("{} names {}, but {}\nCorrect that, or unset it.",
                                             toolchain.origin, toolchain.path, candidate.problem));
    }
    return;
  }
  section.rows.emplace_back("", "builds for " + join(capabilities, " "));
  section.rows.emplace_back("", toolchain.include_dirs.empty()
                                    ? "no CUDA headers, which the built-in ops do not need"
                                    : "headers in " + toolchain.include_dirs.front());
  if (!host_compiler.empty()) {
    section.rows.emplace_back("", "host compiler " + host_compiler);
  }
}

void add_gpu(DoctorSection& section, const client::GpuInfo& gpu, int driver) {
  const std::string title = fmt::format("GPU {}", section.json["gpus"].size());
  const std::string capability = capability_name(gpu.capability);
  Json choice;
  section.rows.emplace_back(title, fmt::format("{}, compute capability {}", gpu.name, capability));
  try {
    const CudaPlan plan =
        choose_cuda(section.caller, section.settings, {{gpu.capability}, driver}, {}, {});
    choice = {{"toolchain", plan.toolchain.label()},
              {"path", plan.toolchain.path},
              {"target", plan.target},
              {"reason", plan.reason}};
    section.rows.emplace_back("",
                              fmt::format("{} by {} ({}): {}", plan.target, plan.toolchain.label(),
                                          plan.toolchain.origin, plan.reason));
  } catch (const Error& error) {
    section.rows.emplace_back("", "no compiler fits, so only prebuilt kernels will load");
    if (!section.settings.no_compile) {
      section.problems.push_back(fmt::format("{}: {}", title, error.what()));
    }
  }
  section.json["gpus"].push_back(
      {{"name", gpu.name}, {"capability", capability}, {"choice", choice}});
}

// Why torch's own builder could not compile a CUDA source here; else empty.
std::string pip_build_fault(const client::Caller& caller, int torch_cuda) {
  const std::string nvcc = torch_default_nvcc(caller);
  if (nvcc.empty()) {
    const auto home = variable(caller.environment, "CUDA_HOME");
    return home ? fmt::format("CUDA_HOME is {}, which has no bin/nvcc", *home) : "there is no nvcc";
  }
  const Toolkit toolkit = find_toolkits(caller, nvcc).front();
  const std::string name = fmt::format("{} at {}", toolkit.nvcc.label(), nvcc);
  if (!toolkit.problem.empty()) {
    return fmt::format("{} cannot be used: {}", name, toolkit.problem);
  }
  if (!toolkit.suits(torch_cuda)) {
    return fmt::format("torch is for CUDA {}, and would take {}", cuda_version_name(torch_cuda),
                       name);
  }
  // torch hands CC to nvcc.
  const auto other = variable(caller.environment, "NVCC_CCBIN").value_or("gcc");
  const std::string wanted = variable(caller.environment, "CC").value_or(other);
  const std::string compiler = caller.program(wanted);
  if (compiler.empty()) {
    const bool is_plain_name = wanted.find_first_of(" /") == std::string::npos;
    return is_plain_name ? fmt::format("nvcc needs {}, which is not on PATH", wanted) : "";
  }
  try {
    const std::string refusal =
        host_compiler_refusal(toolkit.nvcc.path, compiler, caller.environment);
    return refusal.empty() ? ""
                           : fmt::format("{} does not support {} ({})", name, compiler, refusal);
  } catch (const Error& error) {
    return fmt::format("{} fails with {} ({})", name, compiler, error.what());
  }
}

}  // namespace

void examine_torch(DoctorSection& section) {
  const auto torch = client::find_torch(section.caller.package_dirs);
  if (!torch) {
    section.rows.emplace_back("version",
                              section.caller.package_dirs.empty()
                                  ? "not examined; run `python -m opkiln doctor` for that"
                                  : "not installed");
    return;
  }
  const int cuda = cuda_of(torch);
  const std::string fault = cuda == 0 ? "" : pip_build_fault(section.caller, cuda);
  section.json = {{"version", torch->version},
                  {"cuda", torch->cuda},
                  {"folder", torch->folder},
                  {"pip_builds_fail_because", fault}};
  section.rows = {{"version", fmt::format("{} in {}", torch->version, torch->folder)},
                  {"built for", cuda == 0 ? "no CUDA" : "CUDA " + torch->cuda}};
  if (!fault.empty()) {
    section.warnings.push_back(fmt::format(
        "pip cannot build CUDA packages here: {}.\nUse `opkiln install PACKAGE`, or run `opkiln "
        "toolkit install` and then `opkiln run -- pip install PACKAGE`.",
        fault));
  }
}

void examine_cuda(DoctorSection& section) {
  const client::GpuReport report = client::list_gpus();
  const std::string driver = cuda_version_name(report.driver);
  section.json = {{"driver", report.driver != 0 ? Json(driver) : Json()},
                  {"gpus", Json::array()},
                  {"no_gpu_because", report.problem},
                  {"toolchains", Json::array()}};
  section.rows.emplace_back(
      "driver",
      report.driver != 0 ? "for CUDA " + driver + " (its own number, not a toolkit's)" : "none");
  if (report.gpus.empty()) {
    section.rows.emplace_back("GPUs", "none: " + report.problem);
  }
  for (const client::GpuInfo& gpu : report.gpus) {
    add_gpu(section, gpu, report.driver);
  }
  for (const CudaCompiler compiler : {CudaCompiler::nvrtc, CudaCompiler::nvcc}) {
    const std::vector<CudaCandidate> candidates =
        find_cuda_compilers(section.caller, section.settings, compiler, true);
    if (candidates.empty()) {
      section.rows.emplace_back(CudaInstall{compiler}.label(), "none");
    }
    for (const CudaCandidate& candidate : candidates) {
      add_toolchain(section, candidate);
    }
  }
}

}  // namespace opkiln::daemon
