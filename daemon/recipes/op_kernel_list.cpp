#include "daemon/recipes/op_kernel_list.hpp"

#include "daemon/compile/judge.hpp"
#include "daemon/compile/tools.hpp"

namespace opkiln::daemon {
namespace {

// A load does not know the GPU, so it lists the kernels that a recent one would have.
constexpr int k_listed_capability = 90;
constexpr int k_listed_version = 13000;

CompileUnit listing_unit(const Session& session, const OpDescription& op) {
  const CudaCompiler compiler = op.compiler == "nvcc" ? CudaCompiler::nvcc : CudaCompiler::nvrtc;
  return {Step::kernel_list,
          op.name,
          embedded_toolchain(),
          op.device,
          device_scan_arguments(op.device.options.flags, k_listed_capability, compiler,
                                k_listed_version),
          session.caller.cpu.architecture};
}

}  // namespace

Obtained obtain_kernel_list(Builder& builder, const Session& session, const OpDescription& op) {
  // Any worker's list will do, since each kernel's own build confirms its signature.
  const Expectation expected{.roots = op.device.roots,
                             .units = [&] { return std::vector{listing_unit(session, op)}; }};
  // The first release kept the sources as a list's artifact, and those must not be published.
  const auto judge_list = [&](const cache::Record& record) {
    return record.artifact_size > 0 && session.purpose == Purpose::prewarm &&
                   session.may_compile() && publishes(session.access)
               ? Verdict::other_toolchain("it holds the sources")
               : judge(session, record, expected);
  };
  const auto build = [&](const Session& shared) {
    return run_unit(shared, listing_unit(shared, op), ScratchDir(shared.caller));
  };
  RequestKey key = op.device.key("scan");
  key.add("compiler", op.compiler == "nvcc" ? "nvcc" : "auto");
  return builder.obtain(session, {.key = key,
                                  .op = op.name,
                                  .kind = "scan",
                                  .variant = "kernel list",
                                  .circumstances = op.device.folders(),
                                  .judge = judge_list,
                                  .build = build,
                                  .present_inputs = [&] { return op.device.present_inputs(); }});
}

DeviceSources device_sources(const OpDescription& op, const cache::Record& list) {
  return {.name = op.name,
          .built_in = op.built_in,
          .needs_nvcc = op.compiler == "nvcc",
          .flags = op.device.options.flags,
          .defines = op.device.options.defines,
          .unaccounted = op.device.options.unaccounted,
          .snapshot = pack(take_snapshot(op.device, decode_inputs(list.inputs)))};
}

Words device_scan_arguments(const Words& flags, int capability, CudaCompiler compiler,
                            int version) {
  Words words{"-std=c++17", fmt::format("-D__CUDA_ARCH__={}0", capability),
              fmt::format("-D__CUDACC_VER_MAJOR__={}", version / 1000),
              fmt::format("-D__CUDACC_VER_MINOR__={}", version % 1000 / 10),
              compiler == CudaCompiler::nvrtc ? "-D__CUDACC_RTC__" : "-D__NVCC__"};
  if (value_of(parse_flags(flags, Dialect::nvcc), "-std") == "c++20") {
    words.emplace_back("-std=c++20");
  }
  return words + host_macros_in(flags);
}

}  // namespace opkiln::daemon
