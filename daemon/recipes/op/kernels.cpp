#include "daemon/recipes/op/kernels.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "client/protocol/arch.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/compile/kernel_scan.hpp"

namespace opkiln::daemon {
namespace {

// Line tables hold each file's time, which would make every build differ.
void reset_times(const std::string& folder) {
  const std::array<timespec, 2> long_ago{{{1, 0}, {1, 0}}};
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    utimensat(AT_FDCWD, entry.path().c_str(), long_ago.data(), AT_SYMLINK_NOFOLLOW);
  }
}

// The snapshot is in the key, so a record lists only what was read outside of it.
std::string inputs_outside(const CompileUnit& unit, std::string_view inputs) {
  std::vector<Input> outside;
  for (Input& input : decode_inputs(inputs)) {
    if (input.place.root >= unit.set.roots.size() && input.place.root != RootedPath::k_absolute &&
        !input.place.path(unit.all_roots()).starts_with(unit.set.roots[0].path)) {
      input.place.root -= unit.set.roots.size();
      outside.push_back(std::move(input));
    }
  }
  return encode_inputs(outside);
}

// Clang's symbols may differ from the compiler's, which names anonymous namespaces in its own way.
client::Functions with_symbols(const WorkerResult& scan, const Words& symbols) {
  client::Functions functions = scan.functions;
  for (size_t index = 0, next = 0; index < functions.size(); ++index) {
    if (!scan.addresses[index].empty()) {
      functions[index].symbol = symbols.at(next++);
    }
  }
  std::erase_if(functions,
                [](const client::Function& function) { return function.symbol.empty(); });
  return functions;
}

std::string variant_of(Words kernels) {
  std::erase(kernels, "");
  return join(kernels, ";");
}

// An image serves if it has all that is wanted. The fullest spares the process the most reloads.
Verdict with_contents_judged(const Verdict& verdict, const Words& held, const Words& wanted) {
  constexpr int k_ranked_sizes = 64;
  for (const std::string& kernel : wanted) {
    if (!kernel.empty() && std::ranges::count(held, kernel) == 0) {
      return Verdict::other_headers("it lacks " + kernel);
    }
  }
  const int size = std::min(static_cast<int>(held.size()), k_ranked_sizes - 1);
  return verdict.rank ? Verdict{*verdict.rank * k_ranked_sizes + size} : verdict;
}

// By one choice of compiler.
class KernelImage {
 public:
  KernelImage(const Session& session, const DeviceSources& sources, const SourceSnapshot& snapshot,
              const Words& kernels, const GpuRequest& wish, bool needs_nvcc)
      : m_session(session),
        m_sources(sources),
        m_snapshot(snapshot),
        m_kernels(kernels),
        m_wish(wish),
        m_required(needs_nvcc ? std::optional(CudaCompiler::nvcc) : std::nullopt) {}

  Expectation expectation_of(const cache::Record& record) {
    const cache::Requirements& needs = record.requirements;
    const auto rank = rank_device_code(needs, m_wish);
    if (!rank) {
      return {.other_target = fmt::format("there is code for {} that needs a CUDA {} driver",
                                          needs.gpu_target, cuda_version_name(needs.min_driver))};
    }
    const client::Settings& settings = m_session.settings;
    const bool is_pinned = !settings.nvrtc.empty() || !settings.nvcc.empty();
    const bool wants_own = (!m_sources.built_in || is_pinned) && !settings.no_compile && has_plan();
    if ((wants_own || (m_session.wants_exact_target() && has_plan())) &&
        needs.gpu_target != plan().target) {
      return {.other_target = fmt::format("{}, was {}", plan().target, needs.gpu_target)};
    }
    if (!wants_own) {
      return {.rank = *rank};
    }
    const Toolchain own = toolchain();
    return {.fingerprint = own.fingerprint, .label = own.label, .rank = *rank, .roots = own.roots};
  }

  Built build(const Session& session) {
    const ScratchDir scratch(session.caller);
    unpack_snapshot(m_snapshot, scratch.path());
    const std::string variant = variant_of(m_kernels);
    CompileUnit unit{.kind = UnitKind::image,
                     .name = m_sources.name + (variant.empty() ? "" : " " + variant),
                     .toolchain = toolchain(),
                     .set = sources_in(scratch),
                     .flags = m_sources.flags,
                     .architecture = session.caller.cpu.architecture,
                     .kernels = m_kernels,
                     .hides_warnings = m_sources.built_in};
    WorkerResult scan = scan_for_image({session, unit, scratch}, plan());
    unit.kernels = scan.addresses;
    std::erase(unit.kernels, "");
    write_file(unit.source_path(), unit.set.sources[0].text + scan.epilogues[0]);
    reset_times(scratch.path());
    Built built = run_unit(session, unit, scratch);
    built.record.details = pack(with_symbols(scan, split(built.record.details, "\n")));
    built.record.inputs = inputs_outside(unit, built.record.inputs);
    built.record.target = plan().target;
    return built;
  }

  bool uses_nvrtc() { return plan().toolchain.compiler == CudaCompiler::nvrtc; }

  bool has_plan() try {
    plan();
    return true;
  } catch (const Error&) {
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

  // The last root stands for all else that nvcc reads, such as the host compiler's headers.
  Toolchain toolchain() {
    Toolchain result = cuda_toolchain(m_session, plan());
    for (const std::string& folder : plan().toolchain.include_dirs) {
      result.roots.push_back({folder, Root::toolchain});
    }
    result.roots.push_back({"", Root::source});
    return result;
  }

  // The first source includes the others at its end, which keeps its line numbers.
  SourceSet sources_in(const ScratchDir& scratch) const {
    const std::filesystem::path first = m_snapshot.sources.at(0);
    SourceSet set{{{{0, first}, client::read_output(scratch / first.string())}},
                  {{scratch.path(), Root::source}}};
    set.options.defines = m_sources.defines;
    set.options.unaccounted = m_sources.unaccounted;
    for (size_t index = 1; index < m_snapshot.sources.size(); ++index) {
      const auto other = ("/" / std::filesystem::path(m_snapshot.sources[index]))
                             .lexically_relative(("/" / first).parent_path());
      set.sources[0].text += fmt::format("\n\n#include \"{}\"\n", other.string());
    }
    for (const std::string& folder : m_snapshot.include_dirs) {
      set.roots.push_back({scratch / folder, Root::include});
    }
    for (const std::string& header : m_snapshot.forced_includes) {
      set.options.forced_includes.push_back(m_snapshot.files.contains(header) ? scratch / header
                                                                              : header);
    }
    return set;
  }

  const Session& m_session;
  const DeviceSources& m_sources;
  const SourceSnapshot& m_snapshot;
  const Words& m_kernels;
  GpuRequest m_wish;
  std::optional<CudaCompiler> m_required;
  std::optional<CudaPlan> m_plan;
};

}  // namespace

Obtained obtain_kernels(Builder& builder, const Session& asking, const DeviceSources& sources,
                        Words kernels, const GpuRequest& wish) {
  std::ranges::sort(kernels);
  if (sources.needs_one_image && !kernels.at(0).empty()) {
    kernels.insert(kernels.begin(), "");
  }
  // Include paths are in the snapshot already, and built-ins ignore compiler variables.
  Session session = asking;
  std::erase_if(session.caller.environment, [&](const auto& entry) {
    const std::string& name = entry.first;
    return name == "CPATH" || name.ends_with("_INCLUDE_PATH") ||
           (sources.built_in && name.starts_with("NVCC_") && name.ends_with("_FLAGS"));
  });
  const auto snapshot = unpack<SourceSnapshot>(sources.snapshot);
  KernelImage chosen(session, sources, snapshot, kernels, wish, sources.needs_nvcc);
  KernelImage fallback(session, sources, snapshot, kernels, wish, true);
  const auto judge_image = [&](const cache::Record& record) {
    KernelImage& image = record.compiler == cache::Compiler::nvcc_for_nvrtc ? fallback : chosen;
    const Verdict verdict = judge(session, record, image.expectation_of(record));
    return sources.needs_one_image
               ? with_contents_judged(verdict, split(record.variant, ";"), kernels)
               : verdict;
  };
  const auto build = [&](const Session& shared) {
    try {
      return chosen.build(shared);
    } catch (const NeedsAnotherCompiler&) {
      if (!chosen.uses_nvrtc() || !session.settings.nvrtc.empty() || !fallback.has_plan()) {
        throw;
      }
      Built built = fallback.build(shared);
      built.record.compiler = cache::Compiler::nvcc_for_nvrtc;
      built.record.toolchain += ", where NVRTC could not";
      return built;
    }
  };
  RequestKey key("device");
  key.add("kernel", kernels.at(0));
  if (sources.has_variables) {
    key.add("variables", "named");
  }
  key.add("compiler", sources.needs_nvcc ? "nvcc" : "auto");
  key.add_content("source", cache::Digest::of(snapshot.identity));
  return builder.obtain(session, {.key = key,
                                  .op = sources.name,
                                  .kind = sources.needs_one_image ? cache::k_kernel_set : "device",
                                  .variant = variant_of(kernels),
                                  .target = target_name(wish.arch),
                                  .failure_key = std::to_string(wish.driver),
                                  .may_run_remotely = session.purpose == Purpose::prewarm,
                                  .judge = judge_image,
                                  .build = build});
}

}  // namespace opkiln::daemon
