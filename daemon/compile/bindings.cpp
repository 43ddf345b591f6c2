#include "daemon/compile/bindings.hpp"

#include "base/file.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"

namespace opkiln::daemon {
namespace {

// A new number retires every object of the earlier rules.
constexpr const char* k_rules = "bindings 1";

// Set by `opkiln install` when it builds again, after a link or a load has failed.
constexpr const char* k_own_compiler_variable = "_OPKILN_OWN_COMPILER";

// With less of torch than these, g++ is done before a header would be.
constexpr std::array k_heavy_headers{"torch/extension.h", "torch/torch.h",   "torch/all.h",
                                     "torch/script.h",    "torch/python.h",  "torch/types.h",
                                     "ATen/ATen.h",       "ATen/Functions.h"};

// Flags that mean the same to Clang, and change nothing that a header can see but for macros that
// it is made with. Those that end in "*" stand for all that start so.
constexpr std::string_view k_shared_flags =
    "-O -O0 -O1 -O2 -O3 -Os -Og -w -fvisibility=* -fvisibility-inlines-hidden -fstack-protector* "
    "-fno-stack-protector -fstack-clash-protection -fcf-protection* -fomit-frame-pointer "
    "-fno-omit-frame-pointer -mno-omit-leaf-frame-pointer -ffunction-sections -fdata-sections "
    "-fno-plt -fno-semantic-interposition -fno-delete-null-pointer-checks -fmacro-prefix-map=* "
    "-ffile-prefix-map=*";
// Flags that the header's own cover, or that change no result. -fopenmp matters only to code that
// is refused.
constexpr std::string_view k_idle_flags =
    "-c -std=* -fPIC -fpic -fwrapv -fno-strict-overflow -fno-strict-aliasing -fexceptions -frtti "
    "-fasynchronous-unwind-tables -pthread -pipe -g0 -s -m64 -march=x86-64 -march=nocona -mtune=* "
    "-ftree-vectorize -fopenmp -fdiagnostics-color* -fmessage-length=* -fdebug-prefix-map=* "
    "-Wl,* -B*";

// Code that has these is undefined or unknown to Clang, and may have worked with g++.
constexpr std::array k_telling_warnings{"return-type",
                                        "uninitialized",
                                        "sometimes-uninitialized",
                                        "unsequenced",
                                        "return-stack-address",
                                        "dangling",
                                        "unknown-attributes",
                                        "ignored-attributes",
                                        "null-dereference",
                                        "undefined-bool-conversion",
                                        "tautological-undefined-compare",
                                        "array-bounds",
                                        "shift-count-overflow",
                                        "division-by-zero",
                                        "potentially-evaluated-expression"};

bool is_listed(std::string_view list, const std::string& word) {
  return std::ranges::any_of(split(list, " "), [&](const std::string& entry) {
    return entry.ends_with('*') ? word.starts_with(trimmed_end(entry, "*")) : word == entry;
  });
}

// Throws Error for a flag that only g++ can be trusted with.
Words flags_for_clang(const Words& of_gcc) {
  Words flags;
  for (const Flag& flag : parse_flags(of_gcc, Dialect::gnu)) {
    const std::string word = join(flag.words, "");
    // With -Werror, what g++ warns of decides the outcome.
    if (is_listed(k_shared_flags, word) || (flag.name == "-W" && word != "-Werror")) {
      flags.push_back(word);
    } else if (!is_listed(k_idle_flags, word)) {
      fail("it has the flag {}", word);
    }
  }
  return flags;
}

// Some systems' compilers have these on by default.
Words hardening_flags(const Words& gcc_macros) {
  const std::string all = join(gcc_macros, "\n");
  Words flags;
  for (const auto& [macro, flag] : {std::pair("__SSP_STRONG__ ", "-fstack-protector-strong"),
                                    {"__CET__ 3", "-fcf-protection"}}) {
    append(flags, Words(contains(all, macro) ? 1 : 0, flag));
  }
  return flags;
}

// A script may add flags, and a name such as g++-12 was somebody's choice.
bool is_usual_gcc(const Toolchain& toolchain) {
  if (toolchain.compiler != cache::Compiler::system || toolchain.is_clang ||
      toolchain.language != "c++" || toolchain.command.size() != 1) {
    return false;
  }
  const std::string name = name_of(toolchain.command[0]);
  return is_listed("c++ g++ cc gcc", name.substr(name.rfind('-') + 1)) &&
         !head_of_file(toolchain.command[0], 2).starts_with("#!");
}

Words macros_of_gcc(const Session& session, const CompileUnit& unit) {
  Words arguments = unit.toolchain.command + unit.toolchain.probed_flags;
  std::ranges::copy_if(unit.set.options.defines, std::back_inserter(arguments), shapes_header);
  append(arguments, {"-w", "-E", "-dM", "-x", "c++", "/dev/null"});
  const Outcome outcome =
      run(compiler_command(session, arguments, client::temporary_dir(session.caller)));
  check_outcome(outcome, "list the compiler's macros");
  if (!contains(outcome.output, "#define __x86_64__ ") ||
      contains(outcome.output, "__FP_FAST_FMA")) {
    fail("g++ may fuse multiplications and additions for this CPU");
  }
  return split(outcome.output, "\n");
}

bool reaches_heavy_header(const SourceSet& set) {
  const auto names_one = [](std::string_view text) {
    return std::ranges::any_of(scan_directives(text).includes, [](const Directive& include) {
      return std::ranges::count(k_heavy_headers, include.name) > 0;
    });
  };
  if (names_one(set.sources[0].text)) {
    return true;
  }
  const IncludeWalk survey = survey_includes(set.roots, set.sources, set.options.defines);
  return std::ranges::any_of(survey.stamps(), [&](const auto& file) {
    return names_one(client::read_source(file.first));
  });
}

// Only a guess, to spare a source that will be refused the wait for a new header.
bool looks_numerical(const std::string& text) {
  const auto has_any = [&](const Words& parts) {
    return std::ranges::any_of(parts,
                               [&](const std::string& part) { return contains(text, part); });
  };
  return has_any({"pragma omp", "parallel_for", "intrin.h"}) ||
         (has_any({"for (", "for("}) &&
          has_any({"accessor<", "data_ptr<float", "data_ptr<double", "data_ptr<scalar_t"}));
}

// __FILE__ and the depfile keep a command's own spelling of a path.
std::string spelled(const std::string& path, const CompileUnit& unit) {
  for (const Flag& flag :
       parse_flags(unit.kind == UnitKind::command ? unit.flags : Words{}, Dialect::gnu)) {
    if (std::string word = flag.value.value_or(flag.name);
        (flag.effect == Effect::include_dir || flag.effect == Effect::operand) &&
        absolute(word, unit.directory) == path) {
      return word;
    }
  }
  return path;
}

void add_search_path(BindingsJob& job, const CompileUnit& unit, const CompileUnit& header) {
  Roots searched;
  for (const Root& root : unit.all_roots()) {
    const std::string mount = root.role == Root::source ? "" : mounted_as(root, header);
    // A source's own folder is the user's, whatever it holds.
    const bool is_library =
        root.role == Root::toolchain ||
        (root.role != Root::source && is_present(root.path + "/cuda_runtime.h"));
    const std::string path = spelled(root.path, unit);
    (is_library ? job.library_dirs : job.own_dirs).push_back(trimmed_end(path, "/"));
    if (root.role == Root::toolchain && !mount.empty()) {
      searched.push_back({mount, Root::system});
    } else if (root.role != Root::toolchain) {
      searched.push_back({mount.empty() ? path : mount, root.role});
    }
  }
  append(job.arguments, root_arguments(searched, true));
  const Words mapping = unit.kind == UnitKind::command
                            ? unit.flags
                            : root_arguments(unit.all_roots(), unit.keeps_paths);
  std::ranges::copy_if(mapping, std::back_inserter(job.arguments), [](const std::string& word) {
    return word.starts_with("-ffile-prefix-map=");
  });
}

}  // namespace

bool allows_embedded_clang(const Session& session) {
  const Environment& environment = session.caller.environment;
  return !variable(environment, "CXX") && !variable(environment, k_own_compiler_variable) &&
         session.reply.refused.empty();
}

cache::Digest fingerprint_with_clang(const cache::Digest& fingerprint) {
  return cache::Digest::of(fingerprint.hex() + embedded_toolchain().fingerprint.hex() + k_rules);
}

// g++'s own object is preferred. If there is one, Clang's has been refused or has failed.
Verdict BindingsCompile::judge_record(const Session& session, const cache::Record& record) const {
  Expectation expected = Expectation::of(m_unit);
  if (m_is_allowed && record.compiler == cache::Compiler::embedded) {
    expected.fingerprint = fingerprint_with_clang(m_unit.toolchain.fingerprint);
    expected.rank = -1;
  }
  return judge(session, record, expected);
}

void BindingsCompile::prepare(const Session& session) try {
  const SourceSet& set = m_unit.set;
  m_header = {};
  if (!m_is_allowed || session.executor != nullptr || !set.options.unaccounted.empty() ||
      std::ranges::none_of(set.roots, &Root::skips_prescan) || !is_usual_gcc(m_unit.toolchain) ||
      !header_unit_for(m_unit, {}) || !reaches_heavy_header(set)) {
    return;
  }
  m_flags = flags_for_clang(m_unit.toolchain.probed_flags);
  m_gcc_macros = macros_of_gcc(session, m_unit);
  m_flags = hardening_flags(m_gcc_macros) + m_flags;
  m_header_unit = header_unit_for(m_unit, m_gcc_macros);
  if (!m_header_unit) {
    fail("it gives one of the headers' own macros an unusual value");
  }
  m_header = obtain_header(m_builder, session, *m_header_unit, m_unit,
                           !looks_numerical(set.sources[0].text));
} catch (const Error& error) {
  session.trace("{} is left to {}: {}", m_unit.name, m_unit.toolchain.label, error.what());
}

ToolResult BindingsCompile::run_clang(const ToolRun& run) const {
  const CompileUnit& unit = run.unit;
  const CompileOptions& options = unit.set.options;
  BindingsJob job = job_with_header(*m_header_unit);
  job.source = {spelled(unit.source_path(), unit), unit.set.sources[0].text};
  job.header = m_header.file;
  job.gcc_macros = m_gcc_macros;
  std::ranges::remove_copy_if(options.defines, std::back_inserter(job.defines), shapes_header);
  add_search_path(job, unit, *m_header_unit);
  append(job.arguments, m_flags);
  const bool is_quiet = std::erase(job.arguments, "-w") > 0;
  // Of what g++ accepts without a word, or what only the headers that are not included define.
  append(job.arguments, {"-Wno-unknown-warning-option", "-Wno-vla-cxx-extension",
                         "-Wno-macro-redefined", "-Wno-unknown-pragmas"});
  for (const char* warning : k_telling_warnings) {
    job.arguments.push_back(std::string("-Werror=") + warning);
  }
  for (const std::string& header : options.forced_includes) {
    append(job.arguments, {"-include", header});
  }
  BindingsResult result = run_bindings_job(run, job);
  if (!result.refusal.empty()) {
    fail("{}", result.refusal);
  }
  std::erase_if(result.files_read, [](const std::string& path) {
    return path.starts_with(client::installation().clang_resource_dir() + "/");
  });
  ToolResult tool{is_quiet ? "" : result.warnings, {.header_tests = result.header_tests}};
  for (const std::string& path : result.files_read) {
    tool.readings.files.push_back(absolute(path, unit.directory));
  }
  if (unit.kind == UnitKind::command) {
    tool.signatures =
        pack(Transcript{.messages = std::exchange(tool.messages, ""),
                        .headers = join(Words{job.source.path} + result.files_read, "\n")});
  }
  return tool;
}

Built BindingsCompile::run(const Session& session, const CompileUnit& unit,
                           const ScratchDir& scratch) const {
  if (m_header.record) {
    CompileUnit ours = unit;
    ours.toolchain = embedded_toolchain();
    ours.toolchain.fingerprint = fingerprint_with_clang(unit.toolchain.fingerprint);
    ours.toolchain.roots = unit.toolchain.roots;
    try {
      Built built = run_unit_with(session, ours, scratch,
                                  [this](const ToolRun& run) { return run_clang(run); });
      if (const auto change = first_change(m_header.record->inputs, m_header_unit->all_roots())) {
        fail("{}", *change);
      }
      return built;
    } catch (const Error& error) {
      session.trace("{} is left to {}: {}", unit.name, unit.toolchain.label, error.what());
    }
  }
  return run_unit(session, unit, scratch);
}

}  // namespace opkiln::daemon
