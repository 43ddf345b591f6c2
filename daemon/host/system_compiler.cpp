#include "daemon/host/system_compiler.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "client/error.hpp"
#include "client/places.hpp"
#include "client/text.hpp"
#include "daemon/build/key.hpp"
#include "daemon/file_digests.hpp"
#include "daemon/words.hpp"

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
constexpr size_t k_most_remembered_probes = 256;

struct CompilerProbe {
  SystemCompiler compiler;
  std::map<std::string, std::optional<FileStamp>> files;
  std::vector<std::string> absent_folders;
  bool is_wrapped = false;

  // A wrapper may choose another compiler at any time, by rules that only it knows.
  bool still_holds() const {
    return !is_wrapped && std::ranges::all_of(files, [](auto& file) {
      return file_stamp(file.first) == file.second;
    }) && std::ranges::none_of(absent_folders, [](auto& path) {
      return access(path.c_str(), F_OK) == 0;
    });
  }
};

std::mutex g_probes_mutex;
std::map<cache::Digest, std::shared_ptr<const CompilerProbe>> g_probes;

// Reads the output of -E -dM -v.
void read_preprocessor_report(const std::string& report, CompilerProbe& probe) {
  SystemCompiler& compiler = probe.compiler;
  bool in_search_list = false;
  for (const std::string& line : client::split(report, "\n")) {
    if (line.starts_with("#define ")) {
      compiler.macros.push_back(line.substr(8, line.find(' ', 8) - 8));
    } else if (line.starts_with("ignoring nonexistent directory ")) {
      probe.absent_folders.push_back(split_words(line).back());
    } else if (in_search_list && line.starts_with(" /")) {
      compiler.roots.push_back({client::absolute(line.substr(1), "/"), Root::toolchain});
    } else {
      in_search_list = line.starts_with("#include <...>");
    }
  }
  const auto value = [&](const char* macro) {
    return client::rest_of_line(report, fmt::format("#define {} ", macro));
  };
  compiler.is_clang = !value("__clang__").empty();
  compiler.label = compiler.is_clang
                       ? fmt::format("clang {}.{}.{}", value("__clang_major__"),
                                     value("__clang_minor__"), value("__clang_patchlevel__"))
                       : fmt::format("gcc {}.{}.{}", value("__GNUC__"), value("__GNUC_MINOR__"),
                                     value("__GNUC_PATCHLEVEL__"));
}

// Reads the output of -###: the programs that a build would run, and the options that they would
// get, which shows what a wrapper, a specs file or a config file adds.
void read_job_list(const std::string& jobs, std::vector<std::string>& programs,
                   std::vector<std::string>& options, SystemCompiler& compiler) {
  for (const std::string& line : client::split(jobs, "\n")) {
    const auto words = split_words(line);
    if (!line.starts_with(' ') || words.size() < 2) {
      continue;
    }
    programs.push_back(words[0]);
    for (size_t index = 1; index < words.size(); ++index) {
      const std::string& word = words[index];
      if (word.starts_with("-L/")) {
        compiler.library_dirs.push_back(word.substr(2));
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
  std::vector<std::string> lines = client::split(outcome.output, "\n");
  std::erase_if(lines, [](auto& line) { return line.find("error: ") == std::string::npos; });
  if (!lines.empty()) {
    outcome.output = client::join(lines, "\n");
  }
  return outcome;
}

CompilerProbe run_probe(const Session& session, const std::vector<std::string>& command,
                        const std::vector<std::string>& flags, Key identity) {
  const std::string temporary = client::temporary_dir(session.caller);
  const auto ask = [&](std::vector<std::string> question) {
    question.insert(question.begin(), flags.begin(), flags.end());
    Command asking = compiler_command(session, command, question);
    asking.environment["TMPDIR"] = temporary;
    const Outcome outcome = run(asking);
    check_compiled(with_only_errors(outcome), "use the compiler " + client::join(command, " "));
    return outcome.output;
  };
  CompilerProbe probe{.compiler = {.command = command}};
  probe.files[command[0]] = file_stamp(command[0]);
  read_preprocessor_report(ask({"-E", "-dM", "-v", "-x", "c++", "/dev/null"}), probe);
  const auto jobs = ask({"-###", "-shared", "-x", "c++", "/dev/null", "-o", "/dev/null"});
  std::vector<std::string> programs;
  std::vector<std::string> options;
  read_job_list(jobs, programs, options, probe.compiler);
  if (programs.empty() || probe.compiler.macros.empty()) {
    client::fail("{} does not answer as g++ or clang++ does. Set CXX to one of those.", command[0]);
  }
  const std::string driver =
      probe.compiler.is_clang ? programs[0] : client::rest_of_line(jobs, "COLLECT_GCC=");
  probe.is_wrapped = file_stamp(find_program(driver, session.caller)) != probe.files[command[0]];
  programs.insert(programs.begin(), {command[0], driver});
  if (!probe.compiler.is_clang) {
    programs.push_back(client::split(ask({"-print-prog-name=ld"}), "\n").back());
  }
  for (size_t index = 0; index < programs.size(); ++index) {
    const std::string path = find_program(programs[index], session.caller);
    probe.files.emplace(path, file_stamp(path));
    identity.add_content(fmt::format("program {}", index),
                         file_digest(path).value_or(cache::Digest{}));
  }
  identity.add("options", options);
  // Debian's clang is a small front to shared libraries, whose build its version line names.
  identity.add("version", probe.compiler.is_clang ? client::rest_of_line(jobs, "") : "");
  probe.compiler.fingerprint = identity.digest();
  return probe;
}

}  // namespace

std::vector<std::string> system_compiler_command(const client::Caller& caller) {
  if (const auto chosen = client::variable(caller.environment, "CXX")) {
    // A path with blanks in it is one word.
    auto words =
        find_program(*chosen, caller).empty() ? split_words(*chosen) : std::vector{*chosen};
    if (words.empty()) {
      return {};
    }
    words[0] = find_program(words[0], caller);
    return words[0].empty() ? std::vector<std::string>{} : words;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (const std::string path = find_program(name, caller); !path.empty()) {
      return {path};
    }
  }
  return {};
}

std::shared_ptr<const SystemCompiler> probe_system_compiler(const Session& session,
                                                            const std::vector<std::string>& command,
                                                            const std::vector<std::string>& flags) {
  Key identity("system compiler");
  for (const char* name : k_compiler_variables) {
    identity.add(name, client::variable(session.caller.environment, name).value_or(""));
  }
  Key question = identity;
  question.add("command", command);
  question.add("flags", flags);
  question.add("PATH", program_path(session.caller));

  std::unique_lock lock(g_probes_mutex);
  const auto known = g_probes.find(question.digest());
  auto probe = known == g_probes.end() ? nullptr : known->second;
  lock.unlock();
  if (!probe || !probe->still_holds()) {
    probe = std::make_shared<CompilerProbe>(run_probe(session, command, flags, identity));
    lock.lock();
    if (g_probes.size() >= k_most_remembered_probes) {
      g_probes.clear();
    }
    g_probes[question.digest()] = probe;
  }
  return {probe, &probe->compiler};
}

Command compiler_command(const Session& session, const std::vector<std::string>& command,
                         const std::vector<std::string>& arguments) {
  Command result{.arguments = command,
                 .environment = session.caller.environment,
                 .directory = session.caller.directory,
                 .timeout = session.settings.compile_timeout};
  result.arguments.insert(result.arguments.end(), arguments.begin(), arguments.end());
  for (const char* name : k_withheld_variables) {
    result.environment.erase(name);
  }
  result.environment["LC_ALL"] = "C";
  result.environment["PATH"] = program_path(session.caller);
  return result;
}

}  // namespace opkiln::daemon
