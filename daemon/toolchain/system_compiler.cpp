// Finds the caller's g++ or clang++, and asks it what it really is.
#include <array>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/build/key.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/toolchain.hpp"

namespace opkiln::daemon {
namespace {

// What gcc, clang and their linkers read. The include paths become flags instead, the locale is
// fixed, and SOURCE_DATE_EPOCH only feeds __DATE__, whose users are never stored.
constexpr std::array k_compiler_variables{
    "COMPILER_PATH", "GCC_EXEC_PREFIX",      "GCC_COMPARE_DEBUG",
    "LIBRARY_PATH",  "LD_RUN_PATH",          "LDEMULATION",
    "GNUTARGET",     "CCC_OVERRIDE_OPTIONS", "CLANG_NO_DEFAULT_CONFIG"};
constexpr std::array k_withheld_variables{"CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH",
                                          "DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES"};

// Reads the output of -E -dM -v, and adds the include folders that it did not find to `paths`.
void read_preprocessor_report(const std::string& report, Toolchain& compiler, Words& paths) {
  Words macros;
  bool in_search_list = false;
  for (const std::string& line : split(report, "\n")) {
    if (line.starts_with("#define ")) {
      macros.push_back(line.substr(8, line.find(' ', 8) - 8));
    } else if (line.starts_with("ignoring nonexistent directory ")) {
      paths.push_back(split_words(line).back());
    } else if (in_search_list && line.starts_with(" /")) {
      compiler.roots.push_back({absolute(line.substr(1), "/"), Root::toolchain});
    } else {
      in_search_list = line.starts_with("#include <...>");
    }
  }
  const auto value = [&](const char* macro) {
    return rest_of_line(report, fmt::format("#define {} ", macro));
  };
  compiler.cpu_features = features_of_macros(macros);
  compiler.is_clang = !value("__clang__").empty();
  const Words parts =
      compiler.is_clang
          ? Words{value("__clang_major__"), value("__clang_minor__"), value("__clang_patchlevel__")}
          : Words{value("__GNUC__"), value("__GNUC_MINOR__"), value("__GNUC_PATCHLEVEL__")};
  compiler.version = join(parts, ".");
  compiler.label = (compiler.is_clang ? "clang " : "gcc ") + compiler.version;
}

// Reads the output of -###: the programs that a build would run, and the options that they would
// get, which shows what a wrapper, a specs file or a config file adds.
void read_job_list(const std::string& jobs, Words& programs, Words& options, Toolchain& compiler) {
  for (const std::string& line : split(jobs, "\n")) {
    const auto words = split_words(line);
    if (!line.starts_with(' ') || words.size() < 2) {
      continue;
    }
    programs.push_back(words[0]);
    for (size_t index = 1; index < words.size(); ++index) {
      const std::string& word = words[index];
      if (word.starts_with("-L/")) {
        compiler.library_dirs.push_back(absolute(word.substr(2), "/"));
      } else if (word == "-D" || word == "-U" || words[index - 1] == "-D" ||
                 words[index - 1] == "-U" ||
                 (word.starts_with('-') && word.find('/') == std::string::npos)) {
        options.push_back(word);
      }
    }
  }
}

// With -v, a mistyped flag's error is one line among forty.
Outcome with_only_errors(Outcome outcome) {
  const Words lines =
      filtered(split(outcome.output, "\n"), [](auto& line) { return contains(line, "error: "); });
  if (!lines.empty()) {
    outcome.output = join(lines, "\n");
  }
  return outcome;
}

// These hand a compile to the compiler that is named after them, or that has their own name further
// down PATH. Any other wrapper may choose one at any time, by rules that only it knows.
bool is_known_launcher(const std::string& path) {
  const std::string name = name_of(real_path(path));
  return name == "ccache" || name == "sccache" || name == "distcc";
}

Words ccache_settings_files(const Environment& environment) {
  const auto value = [&](const char* name) { return variable(environment, name).value_or(""); };
  return {value("CCACHE_CONFIGPATH"),
          value("CCACHE_DIR") + "/ccache.conf",
          "/etc/ccache.conf",
          value("HOME") + "/.ccache/ccache.conf",
          value("HOME") + "/.config/ccache/ccache.conf",
          value("XDG_CONFIG_HOME") + "/ccache/ccache.conf"};
}

// Leaves `paths` empty if the answer holds only for now.
Toolchain run_probe(const Session& session, const Words& command, const Words& flags,
                    const std::string& language, RequestKey identity, Words& paths) {
  const client::Caller& caller = session.caller;
  const std::string temporary = client::temporary_dir(caller);
  const auto ask = [&](const Words& question) {
    const Outcome outcome = run(compiler_command(session, command + flags + question, temporary));
    check_outcome(with_only_errors(outcome), "use the compiler " + join(command, " "));
    return outcome.output;
  };
  Toolchain compiler{.command = command, .probed_flags = flags, .language = language};
  read_preprocessor_report(ask({"-E", "-dM", "-v", "-x", language, "/dev/null"}), compiler, paths);
  const auto jobs = ask({"-###", "-shared", "-x", language, "/dev/null", "-o", "/dev/null"});
  Words programs;
  Words options;
  read_job_list(jobs, programs, options, compiler);
  if (programs.empty() || compiler.version == "..") {
    fail("{} does not answer as g++ or clang++ does. Set CXX to one of those.", command[0]);
  }
  const std::string driver = compiler.is_clang ? programs[0] : rest_of_line(jobs, "COLLECT_GCC=");
  programs.insert(programs.begin(), {command[0], driver});
  if (!compiler.is_clang) {
    programs.push_back(split(ask({"-print-prog-name=ld"}), "\n").back());
  }
  if (const std::string linker = caller.program(programs.back()); !linker.empty()) {
    const Outcome help = run(compiler_command(session, {linker, "--help"}, temporary));
    compiler.linker_lists_inputs = contains(help.output, "--dependency-file");
  }
  for (size_t index = 0; index < programs.size(); ++index) {
    append(paths, program_candidates(programs[index], caller.environment, caller.directory));
    identity.add_content(
        fmt::format("program {}", index),
        cache::file_digest(caller.program(programs[index])).value_or(cache::Digest{}));
  }
  identity.add("options", options);
  // Debian's clang is a small front to shared libraries, whose build its version line names.
  identity.add("version", compiler.is_clang ? rest_of_line(jobs, "") : "");
  compiler.fingerprint = compiler.probed = identity.digest();

  Words launched{command[0]};
  if (is_known_launcher(command[0])) {
    const bool is_named = command.size() > 1 && !command[1].starts_with('-');
    launched = program_candidates(is_named ? command[1] : name_of(command[0]), caller.environment,
                                  caller.directory);
    append(paths, launched + ccache_settings_files(caller.environment));
    std::erase_if(launched,
                  [](auto& path) { return !file_stamp(path) || is_known_launcher(path); });
  }
  if (launched.empty() || file_stamp(launched[0]) != file_stamp(caller.program(driver))) {
    paths.clear();
  }
  return compiler;
}

}  // namespace

Words system_compiler_command(const client::Caller& caller) {
  if (const auto chosen = variable(caller.environment, "CXX")) {
    // A path with blanks in it is one word.
    auto words = caller.program(*chosen).empty() ? split_words(*chosen) : std::vector{*chosen};
    if (words.empty()) {
      return {};
    }
    words[0] = caller.program(words[0]);
    return words[0].empty() ? Words{} : words;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (const std::string path = caller.program(name); !path.empty()) {
      return {path};
    }
  }
  return {};
}

Toolchain system_toolchain(const Session& session, const Words& command, const Words& flags,
                           const std::string& language) {
  static FileMemo<Toolchain> memo;
  const Environment& environment = session.caller.environment;
  RequestKey identity("system compiler");
  for (const char* name : k_compiler_variables) {
    identity.add(name, variable(environment, name).value_or(""));
  }
  RequestKey question = identity;
  question.add("command", command);
  question.add("flags", flags + Words{language});
  question.add("PATH", program_path(environment));
  for (const auto& [name, value] : environment) {
    if (name.starts_with("CCACHE_") || name == "HOME") {
      question.add(name, value);
    }
  }
  return memo.get(question.text(), [&](Words& paths) {
    return run_probe(session, command, flags, language, identity, paths);
  });
}

Words known_extra_flags(const Session& session, const Words& command, const CpuTarget& target) {
  const Words native = system_toolchain(session, command, {"-march=native"}).cpu_features;
  return filtered(extra_feature_flags(target), [&](const std::string& flag) {
    return std::ranges::binary_search(native, flag.substr(2));
  });
}

bool is_read_by_compilers(std::string_view variable) {
  constexpr std::array k_others{"PATH",           "LD_LIBRARY_PATH",   "HOME",
                                "LANG",           "LANGUAGE",          "LC_ALL",
                                "LC_CTYPE",       "LC_MESSAGES",       "GCC_COLORS",
                                "GCC_URLS",       "SOURCE_DATE_EPOCH", "NVCC_CCBIN",
                                "CCACHE_DISABLE", "CCACHE_DIR",        "CCACHE_CONFIGPATH"};
  const auto is_in = [&](const auto& names) { return std::ranges::count(names, variable) != 0; };
  return is_in(k_compiler_variables) || is_in(k_withheld_variables) || is_in(k_nvcc_variables) ||
         is_in(k_others);
}

Command compiler_command(const Session& session, const Words& arguments,
                         const std::string& temporary_dir) {
  Command result{.arguments = arguments,
                 .environment = session.caller.environment,
                 .directory = session.caller.directory,
                 .timeout = session.settings.compile_timeout,
                 .checkpoint = [&session] { session.checkpoint(); }};
  for (const char* name : k_withheld_variables) {
    result.environment.erase(name);
  }
  result.environment[client::k_inside_variable] = "1";
  result.environment["LC_ALL"] = "C";
  result.environment["PATH"] = program_path(session.caller.environment);
  result.environment["TMPDIR"] = temporary_dir;
  return result;
}

}  // namespace opkiln::daemon
