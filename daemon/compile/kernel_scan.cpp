#include "daemon/compile/kernel_scan.hpp"

#include "client/protocol/arch.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"

namespace opkiln::daemon {
namespace {

// A load does not know the GPU, so it lists the kernels that a recent one would have.
constexpr int k_listed_capability = 90;
constexpr int k_listed_version = 13000;

std::vector<CudaPlan> listing_plans(const Session& session, const CompileUnit& list) {
  std::vector<CudaPlan> plans;
  for (const CudaCompiler compiler : {CudaCompiler::nvrtc, CudaCompiler::nvcc}) {
    const bool is_nvrtc = compiler == CudaCompiler::nvrtc;
    const client::Settings& settings = session.settings;
    if (is_nvrtc ? list.needs_nvcc || (settings.nvrtc.empty() && !settings.nvcc.empty())
                 : !list.needs_nvcc && !settings.nvrtc.empty()) {
      continue;
    }
    try {
      CudaPlan plan =
          choose_cuda(session.caller, settings, {{k_listed_capability}}, compiler, list.flags);
      if (!plan.toolchain.include_dirs.empty()) {
        plans.push_back(std::move(plan));
      }
    } catch (const Error&) {
      // A machine with no CUDA still lists kernels.
    }
  }
  return plans;
}

WorkerResult scan_as(const ToolRun& run, const CudaPlan& plan) {
  const CudaInstall& imitated = plan.toolchain;
  const bool is_nvcc = !plan.host_compiler.empty();
  const bool is_cpp20 = value_of(parse_flags(run.unit.flags, Dialect::nvcc), "-std") == "c++20";
  CompileUnit unit = run.unit;
  unit.flags =
      Words{is_cpp20 ? "-std=c++20" : "-std=c++17",
            fmt::format("-D__CUDA_ARCH__={}0", parse_target(plan.target).value().capability),
            fmt::format("-D__CUDACC_VER_MAJOR__={}", imitated.version / 1000),
            fmt::format("-D__CUDACC_VER_MINOR__={}", imitated.version % 1000 / 10),
            "-include",
            fmt::format("{}/cuda/as_{}.h", client::installation().clang_resource_dir(),
                        is_nvcc ? "nvcc" : "nvrtc")} +
      host_macros_in(run.unit.flags);
  Words folders = imitated.include_dirs;
  if (is_nvcc) {
    const Roots roots = system_toolchain(run.session, {plan.host_compiler}, {}).roots;
    append(folders, transformed(roots, &Root::path));
  } else {
    folders.push_back(nvrtc_libc_dir());
  }
  return run_worker({run.session, unit, run.scratch}, WorkerTask::scan_device, folders);
}

bool is_whole(const WorkerResult& scan) {
  return scan.unread.empty() && scan.missing_headers.empty();
}

std::string complaint_about(const CompileUnit& unit, const WorkerResult& scan, bool had_nvcc) {
  const std::string missing =
      scan.missing_headers.empty()
          ? ""
          : fmt::format(
                "The header {} was not found. If it is yours, add its folder to include_dirs, or "
                "to op.toml's `includes`.\n",
                scan.missing_headers.front());
  const std::string text = fmt::format("cannot compile {}:\n{}{}{}", unit.name, scan.unread,
                                       missing, had_nvcc ? "" : k_nvcc_advice);
  return trimmed_end(text, "\n");
}

}  // namespace

cache::Digest listing_toolkits(const Session& session, const CompileUnit& list) {
  const auto label = [](const CudaPlan& plan) { return plan.toolchain.label(); };
  return cache::Digest::of(join(transformed(listing_plans(session, list), label), "\n"));
}

bool can_build_kernels(const Session& session, const CompileUnit& list) try {
  const auto required = list.needs_nvcc ? std::optional(CudaCompiler::nvcc) : std::nullopt;
  choose_cuda(session.caller, session.settings, {{k_listed_capability}}, required, list.flags);
  return true;
} catch (const Error&) {
  return false;
}

// Most sources include nothing of CUDA's, and so are listed without looking for a toolkit.
ToolResult run_kernel_scan(const ToolRun& run) {
  WorkerResult scan = scan_as(run, {.toolchain = {.version = k_listed_version},
                                    .target = target_name({k_listed_capability})});
  const std::vector<CudaPlan> plans = is_whole(scan) && !run.unit.needs_nvcc
                                          ? std::vector<CudaPlan>()
                                          : listing_plans(run.session, run.unit);
  for (const CudaPlan& plan : plans) {
    if (scan = scan_as(run, plan); is_whole(scan)) {
      break;
    }
  }
  if (!scan.unread.empty() && (!plans.empty() || scan.functions.empty())) {
    throw Error(
        complaint_about(run.unit, scan, !plans.empty() && !plans.back().host_compiler.empty()));
  }
  // Clang does not take the branches that NVRTC or nvcc will.
  return {
      .readings = {.files = scan.files_read, .is_partial = true, .header_tests = scan.header_tests},
      .signatures = pack(scan.functions),
      .target = is_whole(scan) ? "" : k_partial_list};
}

WorkerResult scan_for_image(const ToolRun& run, const CudaPlan& plan) {
  WorkerResult scan = scan_as(run, plan);
  if (!scan.unread.empty()) {
    throw NeedsAnotherCompiler(complaint_about(run.unit, scan, !plan.host_compiler.empty()));
  }
  return scan;
}

}  // namespace opkiln::daemon
