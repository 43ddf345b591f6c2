#include "daemon/op/device_code.hpp"

#include <algorithm>
#include <filesystem>

#include "daemon/build/miss.hpp"
#include "daemon/cuda/arch.hpp"
#include "daemon/cuda/compile.hpp"
#include "daemon/op/device_scan.hpp"
#include "daemon/op/worker_run.hpp"

namespace opkiln::daemon {
namespace {

Roots toolkit_roots(const CudaPlan& plan) {
  Roots roots;
  for (const std::string& folder : plan.toolchain.include_dirs) {
    roots.push_back({folder, Root::toolchain});
  }
  return roots;
}

class DeviceBuild {
 public:
  DeviceBuild(const Session& session, const DeviceSources& sources,
              const std::string& instantiation, const GpuWish& wish)
      : m_session(session),
        m_sources(sources),
        m_snapshot(decode_snapshot(sources.snapshot)),
        m_instantiation(instantiation),
        m_wish(wish),
        m_environment(session.caller.environment) {
    // Include paths are in the snapshot already, and built-ins ignore compiler variables.
    std::erase_if(m_environment, [&](const auto& variable) {
      const std::string& name = variable.first;
      return name == "CPATH" || name.ends_with("_INCLUDE_PATH") ||
             (sources.built_in && name.starts_with("NVCC_") && name.ends_with("_FLAGS"));
    });
  }

  Key key() const {
    Key key("device");
    key.add("kernel", m_instantiation);
    key.add("compiler", m_sources.needs_nvcc ? "nvcc" : "auto");
    key.add_content("source", cache::Digest::of(m_snapshot.identity));
    return key;
  }

  Verdict judge(const cache::Record& record) {
    const cache::Requirements& needs = record.requirements;
    const auto rank = rank_device_code(needs, m_wish);
    if (!rank) {
      return Verdict::other_target(fmt::format("there is code for {} that needs a CUDA {} driver",
                                               needs.gpu_target,
                                               cuda_version_name(needs.min_driver)));
    }
    const client::Settings& settings = m_session.settings;
    const bool is_pinned = !settings.nvrtc.empty() || !settings.nvcc.empty();
    const bool own_toolchain =
        (!m_sources.built_in || is_pinned) && !settings.no_compile && has_plan();
    if ((own_toolchain || (m_session.wants_exact_target() && has_plan())) &&
        needs.gpu_target != plan().target) {
      return Verdict::other_target(fmt::format("{}, was {}", plan().target, needs.gpu_target));
    }
    if (own_toolchain && record.fingerprint != cuda_fingerprint(plan(), m_environment)) {
      return toolchain_differs(plan().toolchain.label(), record);
    }
    const auto change =
        first_change(record.inputs, own_toolchain ? toolkit_roots(plan()) : Roots{});
    return change ? Verdict::other_headers(*change) : Verdict::serves(*rank);
  }

  Built build() {
    Built built;
    built.record.fingerprint = cuda_fingerprint(plan(), m_environment);
    built.record.toolchain = plan().toolchain.label();
    built.record.target = plan().target;
    built.record.requirements = {.gpu_target = plan().target, .min_driver = plan().min_driver};

    const ScratchDir scratch(m_session.scratch_parent());
    const std::string folder = scratch / "sources";
    unpack_snapshot(m_snapshot, folder);
    const SourceSet unit = unit_in(folder);
    const WorkerResult scan = scan_unit(unit, scratch);
    track_outside_headers(unit, built);

    write_file(folder + "/" + m_snapshot.sources[0], unit.sources[0].text + scan.epilogues[0]);
    auto kernels = client::decode_functions(scan.functions);
    std::erase_if(kernels, [](const client::Function& kernel) {
      return kernel.kind != client::FunctionKind::kernel;
    });
    CudaJob job = job_in(folder);
    std::ranges::transform(kernels, std::back_inserter(job.kernels), &client::Function::name);
    CudaImage image = compile_cuda(plan(), job);
    for (size_t index = 0; index < kernels.size(); ++index) {
      kernels[index].symbol = image.symbols[index];
    }
    built.record.signatures = client::encode_functions(kernels);
    built.artifact = std::move(image.bytes);
    if (first_change(built.record.inputs, toolkit_roots(plan())) ||
        built.record.fingerprint != cuda_fingerprint(plan(), m_environment)) {
      built.unrepeatable = "the CUDA toolkit changed while it ran";
    }
    return built;
  }

 private:
  // Throws Error, naming what to install, if there is none.
  const CudaPlan& plan() {
    if (!m_plan) {
      const auto required = m_sources.needs_nvcc ? std::optional(CudaCompiler::nvcc) : std::nullopt;
      m_plan = choose_cuda(m_session.caller, m_session.settings, m_wish, required, m_sources.flags);
    }
    return *m_plan;
  }

  bool has_plan() try {
    plan();
    return true;
  } catch (const client::Error&) {
    return false;
  }

  // The first source includes the others at its end, which keeps its line numbers.
  SourceSet unit_in(const std::string& folder) const {
    const std::filesystem::path first = m_snapshot.sources.at(0);
    SourceSet unit{.sources = {{{0, first}, m_snapshot.files.at(first)}},
                   .roots = {{folder, Root::source}},
                   .options = {.defines = m_sources.defines}};
    for (size_t index = 1; index < m_snapshot.sources.size(); ++index) {
      const auto other = ("/" / std::filesystem::path(m_snapshot.sources[index]))
                             .lexically_relative(("/" / first).parent_path());
      unit.sources[0].text += fmt::format("\n\n#include \"{}\"\n", other.string());
    }
    for (const std::string& include_dir : m_snapshot.include_dirs) {
      unit.roots.push_back({folder + "/" + include_dir, Root::include});
    }
    for (const std::string& header : m_snapshot.forced_includes) {
      unit.options.forced_includes.push_back(
          m_snapshot.files.contains(header) ? folder + "/" + header : header);
    }
    return unit;
  }

  WorkerResult scan_unit(const SourceSet& unit, const ScratchDir& scratch) {
    WorkerJob job{.task = WorkerTask::scan_device,
                  .architecture = m_session.caller.cpu.architecture,
                  .sources = worker_sources(unit),
                  .arguments = device_scan_arguments(
                      m_sources.flags, parse_target(plan().target).value().capability),
                  .instantiation = m_instantiation};
    std::ranges::copy(unit.preprocessor_arguments(), std::back_inserter(job.arguments));
    return run_worker(m_session, job, scratch,
                      m_sources.name + (m_instantiation.empty() ? "" : " " + m_instantiation));
  }

  // NVRTC does not say what it read, so this takes all of the toolkit that it could have.
  void track_outside_headers(const SourceSet& unit, Built& built) {
    Roots roots = unit.roots;
    std::ranges::copy(toolkit_roots(plan()), std::back_inserter(roots));
    IncludeWalk walk(roots);
    walk.walk(unit.sources);
    std::vector<Input> outside;
    for (Input input : walk.inputs()) {
      if (input.place.root >= unit.roots.size()) {
        input.place.root -= input.place.root == Place::k_absolute ? 0 : unit.roots.size();
        outside.push_back(std::move(input));
      }
    }
    built.record.inputs = encode_inputs(outside);
    built.unrepeatable =
        walk.untrackable().empty() ? untrackable_define(m_sources.defines) : walk.untrackable();
  }

  CudaJob job_in(const std::string& folder) const {
    CudaJob job{.directory = folder,
                .source = m_snapshot.sources[0],
                .include_dirs = m_snapshot.include_dirs,
                .flags = m_sources.flags,
                .environment = m_environment,
                .timeout = m_session.settings.compile_timeout};
    std::ranges::copy(m_sources.defines, std::back_inserter(job.flags));
    for (const std::string& header : m_snapshot.forced_includes) {
      job.flags.push_back("--pre-include=" +
                          (m_snapshot.files.contains(header) ? folder + "/" + header : header));
    }
    return job;
  }

  const Session& m_session;
  const DeviceSources& m_sources;
  Snapshot m_snapshot;
  const std::string& m_instantiation;
  GpuWish m_wish;
  client::Environment m_environment;
  std::optional<CudaPlan> m_plan;
};

std::string prewarm_command(const DeviceSources& sources, const GpuWish& wish) {
  const std::string driver = wish.driver == 0 ? "" : " --cuda " + cuda_version_name(wish.driver);
  return fmt::format("opkiln prewarm {} --arch {}{}", sources.spelling, target_name(wish.arch),
                     driver);
}

}  // namespace

Obtained obtain_device_code(Builder& builder, const Session& session, const DeviceSources& sources,
                            const std::string& instantiation, const GpuWish& wish) {
  DeviceBuild device(session, sources, instantiation, wish);
  return builder.obtain(session,
                        {.key = device.key(),
                         .op = sources.name,
                         .kind = "device",
                         .variant = instantiation,
                         .target = target_name(wish.arch),
                         .remedy = prewarm_command(sources, wish),
                         .circumstances = std::to_string(wish.driver),
                         .judge = [&](const cache::Record& record) { return device.judge(record); },
                         .build = [&] { return device.build(); }});
}

}  // namespace opkiln::daemon
