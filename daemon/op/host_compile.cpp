#include "daemon/op/host_compile.hpp"

#include <algorithm>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/files.hpp"
#include "daemon/host/libraries.hpp"
#include "daemon/host/text_compile.hpp"
#include "daemon/inputs/input_watch.hpp"
#include "daemon/op/worker_run.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {
namespace {

bool has_flag(const Words& flags, std::string_view prefix) {
  return std::ranges::any_of(flags,
                             [&](const std::string& flag) { return flag.starts_with(prefix); });
}

// "native" would mean the daemon's CPU, and a different one to each compiler, so it is spelled out
// from the caller's. A user's own -march replaces our target; it could not undo our -m flags.
Words code_flags(const CompileOptions& options, const CpuTarget& target,
                 const Words& beyond_level) {
  Words given = options.flags;
  std::erase_if(given,
                [](const std::string& flag) { return is_native(flag) || flag == "-mtune=native"; });
  return Words{"-std=c++17", "-O2", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"} +
         (has_flag(given, "-march=") ? Words{} : level_flags(target) + beyond_level) + given;
}

bool needs_system_linker(const CompileOptions& options) {
  const Words for_linker{"-Wl,",     "-Xlinker", "-fopenmp", "-fsanitize",
                         "-pthread", "-static",  "-flto",    "-fuse-ld"};
  return !options.libraries.empty() ||
         std::ranges::any_of(
             for_linker, [&](const std::string& flag) { return has_flag(options.flags, flag); });
}

Words system_code_flags(const Session& session, const Words& command, const CompileOptions& options,
                        const CpuTarget& target) {
  return code_flags(
      options, target,
      asks_for_native(options) ? known_extra_flags(session, command, target) : Words{});
}

class HostBuild {
 public:
  HostBuild(const Session& session, const OpDescription& op, const CpuTarget& target)
      : m_session(session),
        m_op(op),
        m_target(target),
        m_scratch(session.caller),
        m_watch(op.host.roots, op.host.sources, op.host.options.defines) {}

  Built build() const {
    if (m_op.compiler == "system" || needs_system_linker(m_op.host.options)) {
      return build_with_system_compiler("Its options ask for that compiler.");
    }
    const CompileOptions& options = m_op.host.options;
    const Words flags = code_flags(
        options, m_target, asks_for_native(options) ? extra_feature_flags(m_target) : Words{});
    const WorkerResult result =
        run_worker(m_session, job(WorkerTask::build_host, flags), m_scratch, m_op.name);
    if (!result.needs_system_compiler.empty()) {
      return build_with_system_compiler("The embedded one says:\n" + result.needs_system_compiler);
    }
    Built built = describe(result.functions, result.macros,
                           m_watch.finish(m_op.host.roots, result.files_read));
    built.record.fingerprint = worker_fingerprint();
    built.record.toolchain = k_worker_label;
    return built;
  }

 private:
  WorkerJob job(WorkerTask task, const Words& flags) const {
    return {.task = task,
            .architecture = m_target.cpu.architecture,
            .sources = worker_sources(m_op.host),
            .arguments = flags + m_op.host.preprocessor_arguments(),
            .library = m_scratch / "op.so"};
  }

  Built build_with_system_compiler(const std::string& why) const {
    const auto compiler = system_compiler_for(m_session, m_op, m_target);
    if (!compiler) {
      client::fail(
          "cannot compile {}: it needs a C++ compiler on this machine, and {} was not found. "
          "Install g++, or set CXX. {}",
          m_op.name, client::variable(m_session.caller.environment, "CXX").value_or("c++"), why);
    }
    const Words flags =
        system_code_flags(m_session, compiler->command, m_op.host.options, m_target);
    const WorkerResult scan = scan_for(*compiler, flags);
    Words objects;
    Words files_read;
    for (const WorkerSource& source : worker_sources(m_op.host)) {
      // Unique symbols would hand a reloaded op the static variables of its earlier self.
      const Words arguments = flags + m_op.host.preprocessor_arguments() +
                              (compiler->is_clang ? Words{} : Words{"-fno-gnu-unique"});
      const TextCompile job{.action = "compile " + m_op.name,
                            .path = source.path,
                            .text = source.text + scan.epilogues[objects.size()],
                            .arguments = arguments,
                            .output = m_scratch / fmt::format("{}.o", objects.size())};
      files_read = files_read + compile_text(m_session, *compiler, job, m_scratch);
      objects.push_back(job.output);
    }
    check_compiled(
        run(scratch_command(m_session, compiler->command, m_scratch,
                            Words{"-shared", "-Wl,-z,defs", "-o", m_scratch / "op.so"} + objects +
                                flags + library_arguments(m_op.host.options, m_session.caller))),
        fmt::format("link {} (define what is missing, or list its library in op.toml)", m_op.name));

    Roots roots = m_op.host.roots;
    roots.insert(roots.end(), compiler->roots.begin(), compiler->roots.end());
    TrackedInputs tracked = m_watch.finish(roots, files_read);
    std::ranges::copy(system_library_inputs(m_op.host.options, *compiler),
                      std::back_inserter(tracked.inputs));
    if (system_compiler_for(m_session, m_op, m_target)->fingerprint != compiler->fingerprint) {
      tracked.unrepeatable = "the compiler changed while it ran";
    }
    Built built = describe(scan.functions, compiler->macros, tracked);
    built.record.fingerprint = compiler->fingerprint;
    built.record.toolchain = compiler->label;
    return built;
  }

  // Clang reads that compiler's C and C++ library, but its own intrinsics. Of the flags it takes
  // the standard, and the others as the feature macros that they define.
  WorkerResult scan_for(const SystemCompiler& compiler, const Words& flags) const {
    Words arguments;
    std::ranges::copy_if(flags, std::back_inserter(arguments), [](const std::string& flag) {
      return flag.starts_with("-std=") || flag == "-fopenmp" || flag.ends_with("signed-char");
    });
    for (const std::string& feature : features_of_macros(compiler.macros)) {
      arguments.push_back("-m" + feature);
    }
    if (!compiler.is_clang) {
      arguments.push_back("-fgnuc-version=" + client::split(compiler.label, " ").back());
    }
    WorkerJob scan = job(WorkerTask::scan_host, arguments);
    for (const Root& root : compiler.roots) {
      const bool is_cpp_library = root.path.find("/c++/") != std::string::npos;
      scan.arguments =
          scan.arguments + Words{is_cpp_library ? "-isystem" : "-idirafter", root.path};
    }
    return run_worker(m_session, scan, m_scratch, m_op.name);
  }

  Built describe(const std::string& functions, const Words& macros,
                 const TrackedInputs& tracked) const {
    Built built{.artifact = read_file(m_scratch / "op.so"), .unrepeatable = tracked.unrepeatable};
    built.record.signatures = functions;
    built.record.inputs = encode_inputs(tracked.inputs);
    built.record.requirements = {.cpu_architecture = m_target.cpu.architecture,
                                 .cpu_features = features_of_macros(macros),
                                 .glibc = glibc_needed_by(built.artifact)};
    return built;
  }

  const Session& m_session;
  const OpDescription& m_op;
  const CpuTarget& m_target;
  ScratchDir m_scratch;
  InputWatch m_watch;
};

}  // namespace

bool asks_for_native(const CompileOptions& options) {
  return std::ranges::any_of(options.flags, is_native);
}

std::shared_ptr<const SystemCompiler> system_compiler_for(const Session& session,
                                                          const OpDescription& op,
                                                          const CpuTarget& target) {
  const Words command = system_compiler_command(session.caller);
  if (command.empty()) {
    return nullptr;
  }
  return probe_system_compiler(session, command,
                               system_code_flags(session, command, op.host.options, target));
}

Built compile_host(const Session& session, const OpDescription& op, const CpuTarget& target) {
  return HostBuild(session, op, target).build();
}

}  // namespace opkiln::daemon
