#include "daemon/recipes/command/command.hpp"

#include "base/file.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/recipes/command/deferral.hpp"
#include "daemon/recipes/command/jit_link.hpp"
#include "daemon/recipes/command/jit_source.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/link.hpp"
#include "daemon/recipes/command/object.hpp"
#include "daemon/recipes/command/old_sources.hpp"
#include "daemon/recipes/command/package.hpp"
#include "daemon/recipes/jit/absent_compilers.hpp"
#include "daemon/recipes/jit/usage.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/view.hpp"
#include "daemon/toolchain/flag_fixes.hpp"
#include "daemon/toolchain/target_fixes.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_not_found_status = 127;  // As a shell's.

class LaunchedCommand {
 public:
  // `placeholder` is the one that this command was put off with, if it was.
  LaunchedCommand(Builder& builder, Session session, const client::CompileSpec& spec,
                  const Placeholder* placeholder = nullptr)
      : m_builder(builder),
        m_given_caller(session.caller),
        m_session(launcher_session(std::move(session))),
        m_placeholder(placeholder),
        m_spec(spec),
        m_compiler(spec.command.at(0)),
        m_arguments(spec.command.begin() + 1, spec.command.end()),
        m_unfixed(m_arguments),
        m_journal(journal_of(m_session.caller)),
        m_jit(client::jit_of(spec.command, m_session.caller)) {}

  client::CompileReply answer() {
    client::CompileReply reply;
    try {
      expand_arguments();
      if (!m_jit.empty() && std::ranges::count(m_arguments, "-shared") > 0 &&
          std::ranges::count(m_arguments, "-c") == 0) {
        return link();
      }
      if (dialect_of(m_compiler) == Dialect::nvcc && is_installed()) {
        fix_flags_for_nvcc();
      }
      answer_gpu_detection(m_arguments, m_session.caller.environment);
      fix_standard();
      reply = compile();
    } catch (const Miss& miss) {
      reply = {.status = 1, .messages = fmt::format("opkiln: error: {}\n", miss.what())};
      // It lacks only the toolkit, and may do without.
      reply.run_instead = !m_jit.empty() && is_installed() && !m_session.settings.no_compile
                              ? m_spec.command
                              : Words{};
    } catch (const Error& error) {
      if (m_placeholder) {  // It is too late to have the launcher run it.
        return {.status = 1, .messages = fmt::format("opkiln: error: {}\n", error.what())};
      }
      if (!is_installed()) {
        return {.status = k_not_found_status,
                .messages = fmt::format("opkiln: error: {} is not installed, and the cache cannot "
                                        "answer this command: {}\n",
                                        m_compiler, error.what())};
      }
      if (!m_jit.empty()) {
        note_jit_uncached(m_session, "a command of " + m_jit, error.what());
      } else if (std::ranges::count(m_arguments, "-c") > 0 ||
                 std::ranges::any_of(m_arguments, client::asks_for_device_image)) {
        m_session.access.warn(fmt::format("a compile is not cached: {}", error.what()));
      }
      const bool is_fixed = m_arguments != m_unfixed;
      reply = {.run_instead = is_fixed ? Words{m_compiler} + m_arguments : m_spec.command,
               .has_nvcc_flags = is_fixed && m_nvcc};
    }
    if (!m_journal.empty()) {
      report_portability(!reply.run_instead.empty());
    }
    say_once(m_raised_standard);
    reply.messages.insert(0, m_notices);
    return reply;
  }

 private:
  bool is_installed() const { return m_compiler.starts_with('/'); }

  client::CompileReply link() const {
    Session linking = m_session;
    linking.caller.environment = without_nvcc_flags(m_given_caller.environment);
    const auto compile_source = [&](const Words& command) {
      LaunchedCommand step(m_builder, linking, {command, m_spec.run});
      step.m_jit = m_jit;
      if (dialect_of(m_compiler) == Dialect::nvcc && is_installed()) {
        step.fix_flags_for_nvcc();
      }
      return step.obtain(step.read(step.m_arguments)).reply;
    };
    return link_for_jit(m_builder, linking, m_jit, Words{m_compiler} + m_arguments, compile_source);
  }

  // What may keep the package's wheel from serving another machine.
  void report_portability(bool is_uncached) const {
    if (std::ranges::any_of(m_arguments, client::asks_for_native_code)) {
      write_event(m_journal, {{"native", true}});
    }
    if (const auto source = std::ranges::find_if(m_arguments, client::is_source_name);
        is_uncached && source != m_arguments.end()) {
      write_event(m_journal, {{"uncached", *source}, {"in", m_session.caller.directory}});
    }
  }

  void say_once(const std::string& notice) {
    static BoundedCache<std::string, bool> said(4096);
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (!notice.empty() && !said.find(m_spec.run + notice)) {
      said.put(m_spec.run + notice, true);
      m_notices += fmt::format("opkiln: {}\n", notice);
      write_event(m_journal, {{"notice", notice}});
    }
  }

  // All that the compiler would read as its arguments.
  void expand_arguments() {
    const Dialect dialect = dialect_of(m_compiler);
    Environment& environment = m_session.caller.environment;
    Words words = m_arguments;
    if (dialect == Dialect::nvcc) {
      if (join(with_nvcc_flags(environment, {}), "").find_first_of("\\\t\n") != std::string::npos) {
        fail("NVCC_PREPEND_FLAGS or NVCC_APPEND_FLAGS has a backslash, tab or line break");
      }
      m_keeps_line_tables = std::ranges::count(with_nvcc_flags(environment, {}), "-lineinfo") > 0;
      words = with_nvcc_flags(environment, words);
      environment = without_nvcc_flags(environment);
    }
    m_arguments = m_unfixed = expand_response_files(words, dialect, m_session.caller.directory);
  }

  void fix_flags_for_nvcc() {
    client::Caller& caller = m_session.caller;
    m_nvcc = nvcc_at(m_compiler, caller);
    m_compiler = m_nvcc->path;
    if (const auto gpus = variable(caller.environment, client::k_gpus_variable)) {
      say_once(fit_targets_to(m_arguments, parse_arch_list(*gpus), *m_nvcc));
    }
    say_once(drop_refused_targets(m_arguments, *m_nvcc));
    fix_host_compiler();
    drop_line_tables();
  }

  // They would put this machine's folders into a wheel, and nvcc has no map for them.
  void drop_line_tables() {
    const auto source = std::ranges::find_if(m_arguments, client::is_source_name);
    if (m_keeps_line_tables || source == m_arguments.end()) {
      return;
    }
    const client::Caller& caller = m_session.caller;
    const auto package = find_package(absolute(*source, caller.directory), caller);
    const auto is_kept = [](const Flag& flag) { return flag.name != "-lineinfo"; };
    const Words kept = words_of(filtered(parse_flags(m_arguments, Dialect::nvcc), is_kept));
    if (package && !package->is_editable && kept != m_arguments) {
      m_arguments = kept;
      say_once("leaving out -lineinfo. To profile by line, set NVCC_APPEND_FLAGS=-lineinfo");
    }
  }

  // By itself nvcc takes the gcc on PATH, however new that is.
  void fix_host_compiler() {
    client::Caller& caller = m_session.caller;
    caller.environment.erase("CXX");
    caller.environment.erase("CUDAHOSTCXX");
    const bool is_named = !value_of(parse_flags(m_arguments, Dialect::nvcc), "-ccbin").empty() ||
                          variable(caller.environment, "NVCC_CCBIN");
    const std::string chosen = choose_host_compiler(*m_nvcc, caller, m_arguments);
    if (!is_named && chosen != caller.program("g++")) {
      append(m_arguments, {"-ccbin", chosen});
      say_once(fmt::format("{} does not support the g++ on PATH, so its host compiler is {}",
                           m_nvcc->label(), chosen));
    }
  }

  void fix_standard() {
    const Dialect dialect = dialect_of(m_compiler);
    const std::string& directory = m_session.caller.directory;
    Roots roots;
    bool is_c = false;
    for (const Flag& flag : parse_flags(m_arguments, dialect)) {
      is_c |= flag.effect == Effect::operand && flag.name.ends_with(".c");
      if (flag.effect == Effect::include_dir) {
        roots.push_back({absolute(*flag.value, directory)});
      }
    }
    m_with_own_standard = m_arguments;
    m_raised_standard = is_c ? "" : raise_standard(m_arguments, dialect, roots);
  }

  // Nothing if it is not to be put off after all.
  std::optional<client::CompileReply> try_to_put_off(const CommandLine& line) try {
    return put_off({.caller = m_given_caller,
                    .command = m_spec.command,
                    .fixed_command = Words{m_compiler} + m_arguments,
                    .fixed_environment = m_session.caller.environment},
                   line);
  } catch (const Error&) {
    return std::nullopt;
  }

  CommandLine read(const Words& arguments) const {
    CommandLine line = read_command_line(Words{m_compiler} + arguments, m_session.caller);
    line.depfile = m_placeholder ? DepfileRequest{} : line.depfile;
    line.jit = m_jit;
    line.jit = needs_real_folders(line) ? "" : m_jit;
    if (line.jit.empty() && !is_installed()) {
      fail("it is no JIT's, or asks for debug information");
    }
    return line;
  }

  CommandResult obtain(const CommandLine& line) const {
    return obtain_command_object(m_builder, m_session, m_compiler, line, m_nvcc);
  }

  // One fix may uncover the need for the next.
  CommandResult obtain_with_fixes(CommandLine line) {
    CommandResult result = obtain(line);
    while (result.reply.status != 0 && compiles_packages_source(line, m_session.caller)) {
      const std::vector<CompatFix> fixes =
          fixes_for_errors(result.reply.messages, line, m_nvcc ? m_nvcc->include_dirs : Words{},
                           m_session.caller.directory);
      if (fixes.empty()) {
        break;
      }
      for (const CompatFix& fix : fixes) {
        append(m_arguments, fix.flags);
        append(m_with_own_standard, fix.flags);
        say_once(fix.notice);
      }
      line = read(m_arguments);
      result = obtain(line);
    }
    // A file that reads none of the headers that insist may need the standard that it was given.
    if (result.reply.status != 0 && !m_raised_standard.empty()) {
      if (CommandResult unfixed = obtain(read(m_with_own_standard)); unfixed.reply.status == 0) {
        m_raised_standard.clear();
        return unfixed;
      }
    }
    return result;
  }

  client::CompileReply compile() {
    const CommandLine line = read(m_arguments);
    const std::string& directory = m_session.caller.directory;
    const std::string source = absolute(line.source, directory);
    if (!m_placeholder && !is_probe(absolute(line.output, directory))) {
      write_event(m_journal, {{"started", source}, {"in", directory}});
    }
    const bool may_wait = may_be_put_off(line, m_session.caller);
    // The link treats a CUDA file as one that has yet to be compiled.
    auto cached = may_wait && line.language == "cu"
                      ? find_command_object(m_builder, m_session, m_compiler, line, m_nvcc)
                      : std::nullopt;
    if (auto reply = may_wait && !cached ? try_to_put_off(line) : std::nullopt) {
      return std::move(*reply);
    }
    bool is_hit = false;
    Words outside;
    const std::shared_ptr<void> however_it_ends(nullptr, [&](void*) {
      write_event(m_journal, {{"done", source}, {"hit", is_hit}, {"outside", outside}});
    });
    CommandResult result = cached ? std::move(*cached) : obtain_with_fixes(line);
    if (m_placeholder) {
      m_placeholder->require_unchanged(split(result.headers, "\n"));
    }
    is_hit = !result.compiled;
    outside = std::move(result.outside);
    return std::move(result.reply);
  }

  Builder& m_builder;
  client::Caller m_given_caller;
  Session m_session;
  const Placeholder* m_placeholder;
  client::CompileSpec m_spec;
  std::string m_compiler;
  Words m_arguments;
  Words m_unfixed;
  Words m_with_own_standard;
  std::string m_raised_standard;
  std::optional<CudaInstall> m_nvcc;
  bool m_keeps_line_tables = false;
  std::string m_journal;
  std::string m_jit;
  std::string m_notices;
};

}  // namespace

Session launcher_session(Session session) {
  Environment& environment = session.caller.environment;
  const std::string journal = journal_of(session.caller);
  // A job that ran before there was a launcher must still run.
  session.settings.no_compile &= !journal.empty() || !environment.contains(client::k_run_variable);
  session.settings.compile_timeout = std::chrono::days(1000);  // The bare compiler has none.
  if (!session.settings.verbose) {
    // Builds read a compiler's stderr, and some take any word there for a fault.
    session.access.warn = [journal](const std::string& text) {
      write_event(journal, {{"notice", text}});
    };
  }
  // No object depends on these, though fingerprints do.
  environment.erase("LIBRARY_PATH");
  environment.erase("LD_RUN_PATH");
  return session;
}

CudaInstall nvcc_at(const std::string& path, const client::Caller& caller) {
  const CudaCandidate found = find_cuda_compilers(caller, {.nvcc = path}, CudaCompiler::nvcc).at(0);
  if (!found.problem.empty()) {
    fail("{}", found.problem);
  }
  CudaInstall nvcc = found.toolchain;
  if (is_in_view(path)) {
    nvcc.include_dirs = cuda_headers(path, nvcc.version, {parent_of(parent_of(nvcc.path))});
    nvcc.path = path;
  }
  return nvcc;
}

client::CompileReply answer_command(Builder& builder, Session session,
                                    const client::CompileSpec& spec) {
  if (!spec.command.at(0).starts_with('/')) {
    if (auto answer = stored_answer(builder, launcher_session(session), spec.command)) {
      return std::move(*answer);
    }
  }
  if (placeholder_folder(session.caller).empty()) {
    return LaunchedCommand(builder, std::move(session), spec).answer();
  }
  PendingLink link(builder, session, spec);
  if (link.placeholders.empty()) {
    return LaunchedCommand(builder, session, spec).answer();
  }
  defer_files(session, link);
  if (!link.compile([](const Placeholder&) { return true; })) {
    return link.said;
  }
  client::CompileReply reply = LaunchedCommand(builder, session, {link.command, spec.run}).answer();
  reply.printed.insert(0, link.said.printed);
  reply.messages.insert(0, link.said.messages);
  return reply;
}

client::CompileReply compile_placeholder(Builder& builder, Session session,
                                         const Placeholder& placeholder, const std::string& run) {
  return LaunchedCommand(builder, std::move(session), {placeholder.command, run}, &placeholder)
      .answer();
}

}  // namespace opkiln::daemon
