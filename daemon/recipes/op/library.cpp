#include "daemon/recipes/op/library.hpp"

#include "daemon/compile/judge.hpp"
#include "daemon/compile/own_paths.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

// Those in the user's folders go by content. A shared one also goes by its folder, which the op
// must remember in order to find it when it is loaded.
void add_libraries_to(RequestKey& key, const CompileOptions& options, const Words& folders) {
  const auto add = [&](const std::string& name, const std::string& path) {
    key.add_content(name, cache::file_digest(path).value_or(cache::Digest{}));
  };
  Words order;
  for (const std::string& library : options.libraries) {
    const std::string path = find_library(library, folders);
    order.push_back(path.empty() ? library : is_shared(path) ? path : name_of(path));
    if (!path.empty()) {
      add(fmt::format("library {} ({})", name_of(path), order.size()), path);
    }
  }
  // -Bstatic passes over the shared library of that name.
  for (const std::string& library :
       std::ranges::count(order, "-Wl,-Bstatic") > 0 ? options.libraries : Words{}) {
    const std::string archive = find_library(":lib" + library + ".a", folders);
    add("archive " + name_of(archive), archive);
  }
  key.add("libraries", order);
}

Words library_arguments(const CompileOptions& options, const Words& folders) {
  Words words;
  std::ranges::for_each(folders,
                        [&](const std::string& folder) { words.push_back("-L" + folder); });
  for (const std::string& library : options.libraries) {
    words.push_back(library.starts_with('/') || library.starts_with("-Wl,") ? library
                                                                            : "-l" + library);
    const std::string path = find_library(library, folders);
    // CUDA's stubs are for linking only, and must never be found in place of the driver.
    if (is_shared(path) && !parent_of(path).ends_with("/stubs")) {
      append(words, {"-Xlinker", "-rpath", "-Xlinker", parent_of(path)});
    }
  }
  return words;
}

class OpLibrary {
 public:
  OpLibrary(const Session& session, const OpDescription& op, const CpuTarget& target)
      : m_session(session), m_op(op), m_options(op.host.options), m_target(target) {}

  bool keeps_paths() const { return m_keeps_paths; }

  RequestKey key() const {
    RequestKey key = m_op.host.key("host");
    key.add("architecture", m_target.cpu.architecture);
    key.add("compiler", m_op.compiler == "system" ? m_op.compiler : "auto");
    if (asks_for_native(m_options)) {
      key.add("native features", m_target.cpu.features);
    }
    add_libraries_to(key, m_options, user_library_dirs(m_options, m_session.caller));
    if (m_keeps_paths) {
      key.add("folders", own_folders(m_op.host));
    }
    return key;
  }

  Expectation expectation_of(const cache::Record& record) {
    const client::Settings& settings = m_session.settings;
    const bool is_embedded = record.compiler == cache::Compiler::embedded;
    const bool any_will_do =
        m_op.built_in || settings.no_compile || (!is_embedded && cxx().command.empty());
    const Toolchain own = any_will_do ? Toolchain() : is_embedded ? embedded_toolchain() : cxx();
    Expectation expected{.fingerprint = any_will_do ? std::nullopt : std::optional(own.fingerprint),
                         .label = own.label,
                         .rank = static_cast<int>(record.requirements.cpu_features.size()),
                         .roots = m_op.host.roots + own.roots,
                         .link_roots = link_roots(m_options, own.library_dirs),
                         .units = [this, own] { return units_for(own); },
                         .library_hints = library_hints()};
    const bool lower_will_do = any_will_do && !m_session.wants_exact_target() &&
                               (settings.cpu.empty() || settings.no_compile);
    // The levels' names sort as the levels do.
    if (lower_will_do ? record.target > m_target.name : record.target != m_target.name) {
      expected.other_target = fmt::format("{}, was {}", m_target.name, record.target);
    }
    return expected;
  }

  LibraryHints library_hints() const {
    return [this] {
      return m_options.flags + m_options.libraries + user_library_dirs(m_options, m_session.caller);
    };
  }

  Built build(const Session& session) {
    std::string why = "Its options ask for that compiler.";
    if (m_op.compiler != "system" && !m_options.needs_system_linker &&
        m_options.libraries.empty() && m_options.unaccounted.empty()) {
      try {
        const Words native = asks_for_native(m_options) ? extra_feature_flags(m_target) : Words{};
        return run_unit(session, unit(UnitKind::library, embedded_toolchain(), code_flags(native)),
                        ScratchDir(session.caller));
      } catch (const NeedsAnotherCompiler& reason) {
        why = fmt::format("The embedded one says:\n{}", reason.what());
      }
    }
    if (cxx().command.empty()) {
      fail(
          "cannot compile {}: it needs a C++ compiler on this machine, and {} was not found. "
          "Install g++, or set CXX. {}",
          m_op.name, variable(session.caller.environment, "CXX").value_or("c++"), why);
    }
    return build_with_cxx(session);
  }

 private:
  // "native" would mean the daemon's CPU, and a different one to each compiler, so it is spelled
  // out from the caller's. A user's own -march replaces our target; it could not undo our -m flags.
  Words code_flags(const Words& beyond_level) const {
    Words given = m_options.flags;
    std::erase_if(
        given, [](const std::string& flag) { return is_native(flag) || flag == "-mtune=native"; });
    const bool has_target =
        std::ranges::any_of(given, [](auto& flag) { return flag.starts_with("-march="); });
    return Words{"-std=c++17", "-O2", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"} +
           (has_target ? Words{} : level_flags(m_target) + beyond_level) + given;
  }

  // With no command if the caller has no such compiler.
  const Toolchain& cxx() {
    if (!m_cxx) {
      const Words command = system_compiler_command(m_session.caller);
      const bool is_native = !command.empty() && asks_for_native(m_options);
      const Words flags =
          code_flags(is_native ? known_extra_flags(m_session, command, m_target) : Words{});
      m_cxx = command.empty() ? Toolchain() : system_toolchain(m_session, command, flags);
    }
    return *m_cxx;
  }

  CompileUnit unit(UnitKind kind, const Toolchain& toolchain, const Words& flags) const {
    return {.kind = kind,
            .name = m_op.name,
            .toolchain = toolchain,
            .set = m_op.host,
            .flags = flags,
            .architecture = m_target.cpu.architecture,
            .directory = m_session.caller.directory,
            .hides_warnings = m_op.built_in,
            .keeps_paths = m_keeps_paths};
  }

  std::vector<CompileUnit> units_for(const Toolchain& compiler) const {
    std::vector<CompileUnit> units;
    // Unique symbols would hand a reloaded op the static variables of its earlier self.
    const Words flags =
        compiler.probed_flags + (compiler.is_clang ? Words{} : Words{"-fno-gnu-unique"});
    for (const Source& source : m_op.host.sources) {
      units.emplace_back(unit(UnitKind::object, compiler, flags)).set.sources = {source};
    }
    units.push_back(
        unit(UnitKind::link, compiler,
             Words{"-shared", "-Wl,-z,defs"} + compiler.probed_flags +
                 library_arguments(m_options, user_library_dirs(m_options, m_session.caller))));
    return units;
  }

  // Clang reads that compiler's C and C++ library, but its own intrinsics. Of the flags it takes
  // the standard, and the others as the feature macros that they define.
  CompileUnit declarations_for(const Toolchain& compiler) const {
    Words flags;
    std::ranges::copy_if(
        compiler.probed_flags, std::back_inserter(flags), [](const std::string& flag) {
          return flag.starts_with("-std=") || flag == "-fopenmp" || flag.ends_with("signed-char");
        });
    std::ranges::for_each(compiler.cpu_features,
                          [&](auto& feature) { flags.push_back("-m" + feature); });
    if (!compiler.is_clang) {
      flags.push_back("-fgnuc-version=" + compiler.version);
    }
    CompileUnit declarations = unit(UnitKind::library, embedded_toolchain(), flags);
    for (const Root& root : compiler.roots) {
      declarations.set.roots.push_back(
          {root.path, contains(root.path, "/c++/") ? Root::system : Root::after});
    }
    return declarations;
  }

  Built build_with_cxx(const Session& session) {
    const ScratchDir scratch(session.caller);
    const WorkerResult scan =
        run_worker({session, declarations_for(cxx()), scratch}, WorkerTask::scan_host);
    std::vector<CompileUnit> units = units_for(cxx());
    CompileUnit& link = units.back();
    std::vector<Built> objects;
    for (size_t index = 0; index + 1 < units.size(); ++index) {
      units[index].epilogue = scan.epilogues[index];
      units[index].output = link.other_inputs.emplace_back(scratch / fmt::format("{}.o", index));
      objects.push_back(run_unit(session, units[index], scratch));
    }
    link.name += " (define what is missing, or list its library in op.toml)";
    Built built = run_unit(session, link, scratch);
    for (const Built& object : objects) {
      add_to_link(built, object.record, object.uncacheable, link.all_roots());
    }
    built.record.details = pack(scan.functions);
    return built;
  }

  const Session& m_session;
  const OpDescription& m_op;
  const CompileOptions& m_options;
  const CpuTarget& m_target;
  const bool m_keeps_paths = !m_op.built_in && uses_own_path(m_op.host);
  std::optional<Toolchain> m_cxx;
};

}  // namespace

bool asks_for_native(const CompileOptions& options) {
  return std::ranges::any_of(options.flags, is_native);
}

Obtained obtain_op_library(Builder& builder, const Session& session, const OpDescription& op,
                           const CpuTarget& target) {
  OpLibrary recipe(session, op, target);
  Obtained library = builder.obtain(
      session,
      {.key = recipe.key(),
       .op = op.name,
       .kind = "host",
       .target = target.name,
       .failure_key = op.host.folders(),
       .is_loaded = true,
       .may_run_remotely =
           session.purpose == Purpose::prewarm && !op.built_in && !recipe.keeps_paths(),
       .judge = [&](auto& record) { return judge(session, record, recipe.expectation_of(record)); },
       .build = [&](const Session& shared) { return recipe.build(shared); },
       .present_inputs = [&] { return op.host.present_inputs(); },
       .remake_key = [&] { return recipe.key(); }});
  const cache::Record& record = *library.entry.record;
  require_runnable(session, record, recipe.library_hints());
  if (!op.host.options.depfile.empty()) {
    op.host.give_depfile(record.inputs, recipe.expectation_of(record).roots);
  }
  return library;
}

}  // namespace opkiln::daemon
