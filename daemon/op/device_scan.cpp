#include "daemon/op/device_scan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "daemon/inputs/input_watch.hpp"
#include "daemon/op/worker_run.hpp"

namespace opkiln::daemon {
namespace {

// A load does not know the GPU, so it lists the kernels that a recent one would have.
constexpr int k_listed_capability = 90;
constexpr int k_listed_version = 13000;

// Clang does not take the branches that NVRTC or nvcc will, so this follows all of them.
std::vector<std::string> all_includable_files(const SourceSet& set,
                                              std::vector<std::string> files_read) {
  IncludeWalk walk(set.roots);
  walk.walk(set.sources);
  walk.walk_unreached(files_read);
  for (const auto& [path, stamp] : walk.stamps()) {
    files_read.push_back(path);
  }
  return files_read;
}

Built scan_device_sources(const Session& session, const OpDescription& op) {
  const SourceSet& set = op.device;
  const ScratchDir scratch(session.caller);
  const InputWatch watch(set.roots, set.sources, set.options.defines);
  WorkerJob job{
      .task = WorkerTask::scan_device,
      .architecture = session.caller.cpu.architecture,
      .sources = worker_sources(set),
      .arguments = device_scan_arguments(
          set.options.flags, k_listed_capability,
          op.compiler == "nvcc" ? CudaCompiler::nvcc : CudaCompiler::nvrtc, k_listed_version)};
  std::ranges::copy(set.preprocessor_arguments(), std::back_inserter(job.arguments));
  const WorkerResult scan = run_worker(session, job, scratch, op.name);

  const TrackedInputs tracked = watch.finish(set.roots, all_includable_files(set, scan.files_read));
  Built built{.unrepeatable = tracked.unrepeatable};
  built.artifact = encode(take_snapshot(set, tracked.inputs, built.unrepeatable));
  built.record.fingerprint = worker_fingerprint();
  built.record.toolchain = k_worker_label;
  built.record.signatures = scan.functions;
  built.record.inputs = encode_inputs(tracked.inputs);
  return built;
}

}  // namespace

Obtained obtain_device_scan(Builder& builder, const Session& session, const OpDescription& op) {
  // Any worker's scan will do, since each kernel's own build confirms its signature.
  const auto judge = [&](const cache::Record& record) {
    return Verdict::serves_unless(first_change(record.inputs, op.device.roots));
  };
  Key key = op.device.key("scan");
  key.add("compiler", op.compiler == "nvcc" ? "nvcc" : "auto");
  return builder.obtain(session, {.key = key,
                                  .op = op.name,
                                  .kind = "scan",
                                  .variant = "kernel list",
                                  .circumstances = op.device.folders(),
                                  .judge = judge,
                                  .build = [&] { return scan_device_sources(session, op); }});
}

DeviceSources device_sources(const OpDescription& op, std::string snapshot) {
  return {.name = op.name,
          .built_in = op.built_in,
          .needs_nvcc = op.compiler == "nvcc",
          .flags = op.device.options.flags,
          .defines = op.device.options.defines,
          .snapshot = std::move(snapshot)};
}

std::vector<std::string> device_scan_arguments(const std::vector<std::string>& flags,
                                               int capability, CudaCompiler compiler, int version) {
  std::vector<std::string> words{
      "-std=c++17", fmt::format("-D__CUDA_ARCH__={}0", capability),
      fmt::format("-D__CUDACC_VER_MAJOR__={}", version / 1000),
      fmt::format("-D__CUDACC_VER_MINOR__={}", version % 1000 / 10),
      compiler == CudaCompiler::nvrtc ? "-D__CUDACC_RTC__" : "-D__NVCC__"};
  std::ranges::copy_if(flags, std::back_inserter(words), [](const std::string& flag) {
    return flag == "-std=c++20" || flag == "--std=c++20";
  });
  return words;
}

}  // namespace opkiln::daemon
