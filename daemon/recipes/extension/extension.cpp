#include "daemon/recipes/extension/extension.hpp"

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/compile/bindings.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/compile/own_paths.hpp"
#include "daemon/recipes/extension/tools.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

class Extension {
 public:
  Extension(Builder& builder, const Session& session, const client::ExtensionSpec& spec,
            const CpuTarget& target, bool keeps_order)
      : m_builder(builder), m_session(session), m_plan(spec, session.caller, target, keeps_order) {
    try {
      m_tools =
          session.settings.no_compile ? ExtensionTools() : find_extension_tools(session, m_plan);
    } catch (const Error& error) {
      m_why_no_tools = error.what();
    }
    // Without tools any trusted build will do, and only the headers that come with torch and the
    // sources are looked at.
    const Toolchain& linker = m_tools.linker;
    m_expected = {
        .fingerprint = linker.command.empty() ? std::nullopt : std::optional(linker.fingerprint),
        .label = linker.label,
        .roots = m_plan.roots,
        .link_roots = link_roots(m_plan.link, linker.library_dirs),
        .units = [this] { return units(); },
        .library_hints =
            [this] {
              return m_plan.spec.ldflags + m_plan.library_dirs + Words{m_plan.spec.torch_dir};
            }};
    m_request.is_withheld = m_tools.misfits_torch;
  }
  Extension(const Extension&) = delete;

  bool is_reordered() const { return !std::ranges::is_sorted(m_plan.link_order); }

  std::optional<cache::Entry> find() {
    return m_builder.find(m_session, m_request, m_session.widest_lookup());
  }

  bool is_by_clang(const cache::Record& record) const {
    return m_expected.fingerprint &&
           record.fingerprint == fingerprint_with_clang(*m_expected.fingerprint);
  }

  Obtained build() {
    if (!m_session.may_compile()) {
      throw Miss(m_builder.cache(), m_session, m_request);
    }
    if (!m_why_no_tools.empty()) {
      fail("cannot build {}: {}", m_plan.spec.name, m_why_no_tools);
    }
    std::ranges::for_each(m_tools.notices, m_session.access.warn);
    return compile_and_link();
  }

  void finish(const cache::Record& record) const {
    require_runnable(m_session, record, m_expected.library_hints);
    if (const SourceSet& first = m_plan.sets[0]; !first.options.depfile.empty()) {
      first.give_depfile(record.inputs, m_plan.roots);
    }
  }

 private:
  Verdict judge_library(const cache::Record& record) const {
    if (!m_allows_clang || !is_by_clang(record)) {
      return judge(m_session, record, m_expected);
    }
    Expectation expected = m_expected;
    expected.fingerprint = record.fingerprint;
    expected.rank = -1;
    return judge(m_session, record, expected);
  }

  Obtained compile_and_link() {
    std::vector<CompileUnit> all = units();
    CompileUnit& link = all.back();
    const ScratchDir scratch(m_session.caller);
    link.other_inputs.resize(m_plan.sets.size());
    const std::vector<Obtained> objects = obtain_objects(all, scratch);
    const bool has_clangs = std::ranges::any_of(objects, [](const Obtained& object) {
      return object.entry.record->compiler == cache::Compiler::embedded;
    });
    if (has_clangs) {
      link.toolchain.fingerprint = fingerprint_with_clang(link.toolchain.fingerprint);
      link.toolchain.label += " with " + embedded_toolchain().label;
    }
    m_request.present_inputs = [&] {
      std::string digests = m_expected.fingerprint->hex();
      std::ranges::for_each(objects,
                            [&](auto& object) { digests += object.entry.record->id().hex(); });
      return digests;
    };
    m_request.build = [&](const Session& shared) {
      Built built = run_unit(shared, link, scratch);
      for (size_t index = 0; index < objects.size(); ++index) {
        add_to_link(built, *objects[index].entry.record, objects[index].uncacheable,
                    all[index].all_roots());
      }
      return built;
    };
    try {
      return m_builder.obtain(m_session, m_request);
    } catch (const Error&) {
      if (!has_clangs) {
        throw;
      }
    }
    m_allows_clang = false;
    return compile_and_link();
  }

  // An object for each source, and then their link.
  std::vector<CompileUnit> units() const {
    const client::ExtensionSpec& spec = m_plan.spec;
    std::vector<CompileUnit> all;
    for (const SourceSet& set : m_plan.sets) {
      all.push_back({UnitKind::object,
                     fmt::format("{} of {}", set.sources[0].place.name, spec.name),
                     is_cuda(set) ? m_tools.cuda : m_tools.cxx, set,
                     is_cuda(set) ? m_tools.cuda_flags : m_tools.cxx.probed_flags});
      all.back().keeps_paths = m_plan.keeps_paths;
    }
    all.push_back({.kind = UnitKind::link,
                   .name = spec.name,
                   .toolchain = m_tools.linker,
                   .set = {.options = m_plan.link},
                   .flags = m_tools.link_flags,
                   .architecture = m_plan.target.cpu.architecture,
                   .directory = spec.directory});
    return all;
  }

  BuildRequest object_request(const CompileUnit& unit) const {
    const SourceSet searched{unit.set.sources, unit.all_roots(), unit.set.options};
    const Words folders = unit.keeps_paths ? own_folders(unit.set) : Words{};
    const auto make_key = [this, searched, folders] {
      RequestKey key = m_plan.surroundings();
      key.add_all("", searched.key("object"));
      if (!folders.empty()) {
        key.add("folders", folders);
      }
      return key;
    };
    const auto compile = std::make_shared<BindingsCompile>(m_builder, unit, m_allows_clang);
    return {
        .key = make_key(),
        .op = m_plan.spec.name,
        .kind = "object",
        .variant = unit.set.sources[0].place.name,
        .failure_key = searched.folders(),
        .expected_memory = k_torch_compile_bytes,
        .memory_family = m_plan.spec.name + " " + unit.toolchain.label,
        .may_run_remotely = !unit.keeps_paths,
        .is_withheld = m_tools.misfits_torch,
        .judge = [this, compile](auto& record) { return compile->judge_record(m_session, record); },
        .prepare = [compile](const Session& shared) { compile->prepare(shared); },
        .build =
            [compile, &unit](const Session& shared) {
              return compile->run(shared, unit, ScratchDir(shared.caller));
            },
        .present_inputs = [&unit] { return unit.set.present_inputs(); },
        .remake_key = make_key};
  }

  // Each goes into a file for the link. All are looked for side by side, but only a few are
  // compiled at a time, so that the first error ends the build.
  std::vector<Obtained> obtain_objects(std::vector<CompileUnit>& all,
                                       const ScratchDir& scratch) const {
    const size_t count = m_plan.sets.size();
    std::vector<Obtained> objects(count);
    const auto keep = [&](size_t index, Obtained object) {
      const size_t position = m_plan.link_order[index];
      std::string& path = all.back().other_inputs[position];
      path = scratch / fmt::format("{}-{}.o", position, object.entry.record->variant);
      write_file(path, std::exchange(object.entry.artifact, {}));
      objects[index] = std::move(object);
    };
    const bool has_team = !m_session.settings.remote.empty();
    parallel_for(has_team ? count : 0, m_session.useful_width(), [&](size_t index) {
      if (auto hit =
              m_builder.find(m_session, object_request(all[index]), m_session.widest_lookup())) {
        keep(index, {std::move(*hit)});
      }
    });
    const bool has_cluster = m_session.executor != nullptr;
    parallel_for(count, has_cluster ? m_session.useful_width() : m_session.job_limit(),
                 [&](size_t index) {
                   if (!objects[index].entry.record) {
                     keep(index, m_builder.obtain(m_session, object_request(all[index])));
                   }
                 });
    return objects;
  }

  Builder& m_builder;
  const Session& m_session;
  ExtensionPlan m_plan;
  ExtensionTools m_tools;
  std::string m_why_no_tools;
  Expectation m_expected;
  bool m_allows_clang = allows_embedded_clang(m_session);
  BuildRequest m_request{.key = m_plan.library_key(),
                         .op = m_plan.spec.name,
                         .kind = "extension",
                         .failure_key = join(m_plan.library_dirs, ":"),
                         .is_loaded = true,
                         .judge = [this](auto& record) { return judge_library(record); },
                         .remake_key = [this] { return m_plan.library_key(); }};
};

}  // namespace

Obtained obtain_extension(Builder& builder, const Session& session,
                          const client::ExtensionSpec& spec, const CpuTarget& target) {
  Extension extension(builder, session, spec, target, false);
  auto hit = extension.find();
  // Records of version 1 are keyed by the order of their sources.
  if (!hit && extension.is_reordered()) {
    hit = Extension(builder, session, spec, target, true).find();
  }
  Obtained library = hit ? Obtained{std::move(*hit)} : extension.build();
  extension.finish(*library.entry.record);
  // If it does not load, the caller asks again and gets that of its own compiler.
  library.entry.is_foreign |= extension.is_by_clang(*library.entry.record);
  return library;
}

}  // namespace opkiln::daemon
