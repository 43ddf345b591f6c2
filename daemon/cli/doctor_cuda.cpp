#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/runtime/gpus.hpp"
#include "daemon/cli/doctor.hpp"
#include "daemon/toolchain/cuda/arch.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"

namespace opkiln::daemon {
namespace {

using Json = nlohmann::json;

void add_toolchain(DoctorSection& section, CudaFind find) {
  const CudaInstall& toolchain = find.toolchain;
  Words capabilities;
  for (const int capability : toolchain.capabilities) {
    capabilities.push_back(capability_name(capability));
  }
  std::string host_compiler;
  if (toolchain.compiler == CudaCompiler::nvcc && find.problem.empty()) {
    try {
      host_compiler = choose_host_compiler(toolchain, section.caller, {});
    } catch (const Error& error) {
      find.problem = error.what();
    }
  }
  section.json["toolchains"].push_back({{"name", toolchain.label()},
                                        {"path", toolchain.path},
                                        {"origin", toolchain.origin},
                                        {"capabilities", capabilities},
                                        {"headers", toolchain.include_dirs},
                                        {"host_compiler", host_compiler},
                                        {"problem", find.problem}});

  section.rows.emplace_back(toolchain.label(),
                            fmt::format("{} ({})", toolchain.path, toolchain.origin));
  if (!find.problem.empty()) {
    section.rows.emplace_back("", "unusable: " + find.problem);
    if (toolchain.origin.starts_with("OPKILN_")) {
      section.problems.push_back(fmt::format("{} names {}, but {}\nCorrect that, or unset it.",
                                             toolchain.origin, toolchain.path, find.problem));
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

}  // namespace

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
    const std::vector<CudaFind> finds =
        survey_cuda(section.caller, section.settings, compiler, true);
    if (finds.empty()) {
      section.rows.emplace_back(CudaInstall{compiler}.label(), "none");
    }
    for (const CudaFind& find : finds) {
      add_toolchain(section, find);
    }
  }
}

}  // namespace opkiln::daemon
