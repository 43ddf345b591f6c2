#include "daemon/op/device_code.hpp"

#include <algorithm>
#include <filesystem>

#include "daemon/build/miss.hpp"
#include "daemon/cuda/arch.hpp"
#include "daemon/cuda/compile.hpp"
#include "daemon/files.hpp"
#include "daemon/op/device_scan.hpp"
#include "daemon/op/worker_run.hpp"

namespace opkiln::daemon {
namespace {

// Marks what nvcc built in NVRTC's place, which serves callers whose own choice is NVRTC.
constexpr std::string_view k_fallback_note = ", where NVRTC could not";

// The last stands for all else that nvcc reads, such as the host compiler's headers.
Roots toolkit_roots(const CudaPlan& plan) {
  Roots roots;
  for (const std::string& folder : plan.toolchain.include_dirs) {
    roots.push_back({folder, Root::toolchain});
  }
  roots.push_back({"", Root::source});
  return roots;
}

class DeviceBuild {
 public:
  DeviceBuild(const Session& session, const DeviceSources& sources, const Snapshot& snapshot,
              const std::string& instantiation, const GpuWish& wish, bool needs_nvcc)
      : m_session(session),
        m_sources(sources),
        m_snapshot(snapshot),
        m_required(needs_nvcc ? std::optional(CudaCompiler::nvcc) : std::nullopt),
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
    return Verdict::serves_unless(
        first_change(record.inputs, own_toolchain ? toolkit_roots(plan()) : Roots{}), *rank);
  }

  Built build() {
    Built built;
    built.record.fingerprint = cuda_fingerprint(plan(), m_environment);
    built.record.toolchain = plan().toolchain.label();
    built.record.target = plan().target;
    built.record.requirements = {.gpu_target = plan().target, .min_driver = plan().min_driver};

    const ScratchDir scratch(m_session.caller);
    const std::string folder = scratch / "sources";
    unpack_snapshot(m_snapshot, folder);
    const SourceSet unit = unit_in(folder);
    const WorkerResult scan = scan_unit(unit, scratch);
    std::vector<Input> inputs = outside_headers(unit, built.unrepeatable);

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
    add_files_read(image.files_read, folder, inputs);
    built.record.inputs = encode_inputs(inputs);
    built.record.signatures = client::encode_functions(kernels);
    built.artifact = std::move(image.bytes);
    if (first_change(built.record.inputs, toolkit_roots(plan())) ||
        built.record.fingerprint != cuda_fingerprint(plan(), m_environment)) {
      built.unrepeatable = "the CUDA toolkit changed while it ran";
    }
    return built;
  }

  bool has_plan() try {
    plan();
    return true;
  } catch (const client::Error&) {
    return false;
  }

 private:
  // Throws Error, naming what to install, if there is none.
  const CudaPlan& plan() {
    if (!m_plan) {
      m_plan =
          choose_cuda(m_session.caller, m_session.settings, m_wish, m_required, m_sources.flags);
    }
    return *m_plan;
  }

  // The first source includes the others at its end, which keeps its line numbers.
  SourceSet unit_in(const std::string& folder) const {
    const std::filesystem::path first = m_snapshot.sources.at(0);
    SourceSet unit{.sources = {{{0, first}, read_file(folder + "/" + first.string())}},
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
                      m_sources.flags, parse_target(plan().target).value().capability,
                      plan().toolchain.compiler, plan().toolchain.version),
                  .instantiation = m_instantiation};
    std::ranges::copy(unit.preprocessor_arguments(), std::back_inserter(job.arguments));
    return run_worker(m_session, job, scratch,
                      m_sources.name + (m_instantiation.empty() ? "" : " " + m_instantiation));
  }

  // NVRTC does not say what it read, so this takes all of the toolkit that it could have.
  std::vector<Input> outside_headers(const SourceSet& unit, std::string& unrepeatable) {
    Roots roots = unit.roots;
    std::ranges::copy(toolkit_roots(plan()), std::back_inserter(roots));
    IncludeWalk walk(roots);
    walk.walk(unit.sources);
    walk.walk_unreached(unit.options.forced_includes);
    std::vector<Input> outside;
    for (Input input : walk.inputs()) {
      if (input.place.root >= unit.roots.size() &&
          !input.place.path(roots).starts_with(unit.roots[0].path)) {
        input.place.root -= input.place.root == Place::k_absolute ? 0 : unit.roots.size();
        outside.push_back(std::move(input));
      }
    }
    unrepeatable =
        walk.untrackable().empty() ? untrackable_define(m_sources.defines) : walk.untrackable();
    return outside;
  }

  // Flags and variables can lead nvcc to any folder.
  void add_files_read(const std::vector<std::string>& paths, const std::string& folder,
                      std::vector<Input>& inputs) {
    const std::vector<std::string>& toolkit = plan().toolchain.include_dirs;
    std::vector<std::string> covered{real_path(folder)};
    std::ranges::transform(toolkit, std::back_inserter(covered), real_path);
    for (const std::string& path : paths) {
      const auto holds_it = [real = real_path(path)](const std::string& top) {
        return real.starts_with(top + "/");
      };
      if (std::ranges::none_of(covered, holds_it)) {
        inputs.push_back({{static_cast<std::uint16_t>(toolkit.size()), path.substr(1)},
                          Input::file,
                          file_digest(path).value_or(cache::Digest{})});
      }
    }
  }

  CudaJob job_in(const std::string& folder) const {
    CudaJob job{.directory = folder,
                .source = m_snapshot.sources[0],
                .include_dirs = m_snapshot.include_dirs,
                .forced_includes = m_snapshot.forced_includes,
                .flags = m_sources.flags,
                .environment = m_environment,
                .timeout = m_session.settings.compile_timeout};
    std::ranges::copy(m_sources.defines, std::back_inserter(job.flags));
    return job;
  }

  const Session& m_session;
  const DeviceSources& m_sources;
  const Snapshot& m_snapshot;
  std::optional<CudaCompiler> m_required;
  const std::string& m_instantiation;
  GpuWish m_wish;
  client::Environment m_environment;
  std::optional<CudaPlan> m_plan;
};

}  // namespace

Obtained obtain_device_code(Builder& builder, const Session& session, const DeviceSources& sources,
                            const std::string& instantiation, const GpuWish& wish) {
  const Snapshot snapshot = decode_snapshot(sources.snapshot);
  DeviceBuild device(session, sources, snapshot, instantiation, wish, sources.needs_nvcc);
  DeviceBuild fallback(session, sources, snapshot, instantiation, wish, true);
  const auto judge = [&](const cache::Record& record) {
    return (record.toolchain.ends_with(k_fallback_note) ? fallback : device).judge(record);
  };
  const auto build = [&] {
    try {
      return device.build();
    } catch (const NeedsNvcc&) {
      if (!session.settings.nvrtc.empty() || !fallback.has_plan()) {
        throw;
      }
      Built built = fallback.build();
      built.record.toolchain += k_fallback_note;
      return built;
    }
  };
  return builder.obtain(session, {.key = device.key(),
                                  .op = sources.name,
                                  .kind = "device",
                                  .variant = instantiation,
                                  .target = target_name(wish.arch),
                                  .circumstances = std::to_string(wish.driver),
                                  .judge = judge,
                                  .build = build});
}

}  // namespace opkiln::daemon
