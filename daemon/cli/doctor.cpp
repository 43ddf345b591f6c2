#include "daemon/cli/doctor.hpp"

#include <sys/statvfs.h>
#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "client/protocol/control.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/build/executor.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/report.hpp"
#include "daemon/toolchain/cpu_target.hpp"
#include "daemon/toolchain/toolchain.hpp"

namespace opkiln::daemon {
namespace {

using Json = nlohmann::json;

void require_access(DoctorSection& section, const std::string& path, int mode,
                    const std::string& remedy) {
  if (!path.empty() && access(path.c_str(), mode) != 0) {
    section.problems.push_back(fmt::format("{}: {}. {}", path, std::strerror(errno), remedy));
  }
}

void examine_installation(DoctorSection& section) {
  const client::Installation& parts = client::installation();
  note(section, "version", OPKILN_VERSION);
  note(section, "prefix", parts.prefix);
  for (const std::string& part : {parts.worker(), parts.nvrtc_runner(), parts.built_in_ops()}) {
    require_access(section, part, X_OK, "Reinstall opkiln.");
  }
}

void examine_cpu(DoctorSection& section) {
  const client::Caller& caller = section.caller;
  note(section, "architecture", caller.cpu.architecture);
  section.json["features"] = caller.cpu.features;
  note(section, "glibc", fmt::format("{}.{}", caller.glibc / 1000, caller.glibc % 1000));
  note(section, "target", cpu_target(caller.cpu, section.settings.cpu).name);
  const std::string compiler = join(system_compiler_command(caller), " ");
  section.json["system_compiler"] = compiler;
  section.rows.emplace_back("compiler", "the embedded Clang, for code with no system header");
  section.rows.emplace_back("", compiler.empty() ? "none for other code; the built-in ops need none"
                                                 : compiler + " for other code");
  if (const auto named = variable(caller.environment, "CXX"); named && compiler.empty()) {
    section.problems.push_back(
        fmt::format("CXX is {}, and there is no such program. Correct or unset it.", *named));
  }
}

void examine_store(DoctorSection& section) {
  constexpr std::uint64_t k_least_free_bytes = 64 << 20;
  const std::string remedy = "Set OPKILN_CACHE_DIR to a writable folder on a local disk with room.";
  note(section, "folder", section.settings.cache_dir);
  const std::string nearest = client::nearest_existing(section.settings.cache_dir);
  require_access(section, nearest + "/", W_OK | X_OK, remedy);
  if (struct statvfs disk{}; statvfs(nearest.c_str(), &disk) == 0) {
    const std::uint64_t free_bytes = disk.f_bavail * disk.f_frsize;
    section.json["free_bytes"] = free_bytes;
    section.rows.emplace_back("free", fmt::format("{:.1f} GiB", free_bytes / double{1 << 30}));
    if (free_bytes < k_least_free_bytes) {
      section.problems.push_back(fmt::format("the disk of {} is full. {}", nearest, remedy));
    }
  }
  const std::optional<int> daemon = client::daemon_process_id(section.caller);
  section.json["daemon_pid"] = daemon ? Json(*daemon) : Json();
  section.rows.emplace_back("daemon", daemon ? fmt::format("running as process {}", *daemon)
                                             : "not running; it starts on demand");
}

// A URL may hold a password, or a signature in its query.
std::string without_secrets(std::string url) {
  const std::size_t host = url.find("://") == std::string::npos ? 0 : url.find("://") + 3;
  if (const std::size_t at = url.rfind('@'); at != std::string::npos && at >= host) {
    url.replace(host, at - host, "(hidden)");
  }
  const std::size_t query = url.find('?');
  return query == std::string::npos ? url : url.substr(0, query) + "?(hidden)";
}

// A load ignores a mistyped variable, since a later release may know it.
void check_variable_names(DoctorSection& section) {
  const Words known = client::setting_variables() + Words{"OPKILN_LAZY", "OPKILN_LAZY_JOBS"};
  for (const auto& [name, value] : section.caller.environment) {
    if (name.starts_with("OPKILN_") && std::ranges::find(known, name) == known.end()) {
      section.problems.push_back(
          fmt::format("{} is not a setting. Did you mean {}?", name, nearest(name, known)));
    }
  }
}

void examine_settings(DoctorSection& section) {
  const client::Settings& settings = section.settings;
  note(section, "files", filtered(client::config_files(section.caller), is_present));
  client::Settings shown = settings;
  shown.remote = without_secrets(settings.remote);
  shown.remote_token = settings.remote_token.empty() ? "" : "(hidden)";
  for_each_named_field(shown, [&](const std::string& name, const auto& value) {
    if constexpr (requires { value.count(); }) {
      note(section, name, value.count());
    } else if (name != "cache_dir") {  // It has a section of its own.
      note(section, name, value);
    }
  });

  check_variable_names(section);
  require_access(section, settings.base_cache, R_OK, "Correct OPKILN_BASE_CACHE.");
  require_access(section, settings.remote_ca, R_OK, "Correct OPKILN_REMOTE_CA.");
  require_access(section, settings.signing_key, R_OK, "Correct OPKILN_SIGNING_KEY.");
  for (const std::string& key : settings.trusted_keys) {
    require_access(section, key, R_OK, "Correct OPKILN_TRUSTED_KEYS.");
  }
  if (!settings.remote.empty() && settings.trusted_keys.empty() && settings.signing_key.empty()) {
    section.problems.emplace_back(
        "no key is trusted, so nothing in the remote cache will be used. Set OPKILN_TRUSTED_KEYS "
        "to your team's .pub files.");
  }
  if (const Executor* executor = find_executor(settings.executor)) {
    append(section.problems, split(executor->problem(section.caller), "\n"));
  }
}

struct Examination {
  const char* key;
  const char* title;
  void (*examine)(DoctorSection&);
};

constexpr Examination k_examinations[] = {
    {"torch", "PyTorch", examine_torch},          {"cuda", "CUDA", examine_cuda},
    {"frameworks", "Packages", examine_packages}, {"cpu", "CPU", examine_cpu},
    {"opkiln", "opkiln", examine_installation},   {"store", "Cache", examine_store},
    {"settings", "Settings", examine_settings},   {"team", "Remote cache", examine_team}};

std::string list_under(std::string title, const Words& items) {
  for (const std::string& item : items) {
    title += "\n  - " + join(split(item, "\n"), "\n    ");
  }
  return title;
}

int run_doctor(const Invocation& invocation) {
  Words problems;
  client::Settings settings;
  try {
    settings = client::read_settings(invocation.caller);
  } catch (const Error& error) {
    problems.push_back(fmt::format("{}\nThe defaults are shown in its place.", error.what()));
    settings.cache_dir = client::store_dir(invocation.caller, "");
  }

  Json json;
  Words warnings;
  std::string text;
  for (const Examination& examination : k_examinations) {
    DoctorSection section{invocation.caller, settings, json[examination.key]};
    try {
      examination.examine(section);
    } catch (const Error& error) {
      section.problems.emplace_back(error.what());
    }
    text += fmt::format("{}\n", examination.title);
    for (const auto& [name, value] : section.rows) {
      text += fmt::format("  {:<16} {}\n", name, value);
    }
    for (const std::string& problem : section.problems) {
      if (std::ranges::none_of(problems, [&](auto& each) { return each.starts_with(problem); })) {
        problems.push_back(problem);
      }
    }
    append(warnings, section.warnings);
    text += "\n";
  }
  json["warnings"] = warnings;
  json["problems"] = problems;
  text += warnings.empty() ? "" : list_under("Warnings", warnings) + "\n\n";
  text += !problems.empty()  ? list_under("Problems", problems)
          : warnings.empty() ? "No problems found."
                             : "No other problems found.";
  if (invocation.has("--json")) {
    print_json(json);
  } else {
    fmt::print("{}\n", text);
  }
  return problems.empty() ? 0 : 1;
}

}  // namespace

void note(DoctorSection& section, const std::string& name, const Json& value) {
  section.json[name] = value;
  const std::string text = value.is_string()  ? value.get<std::string>()
                           : value.is_array() ? join(value, " ")
                           : value.is_null()  ? ""
                                              : value.dump();
  if (!text.empty()) {
    section.rows.emplace_back(name, text);
  }
}

std::vector<Subcommand> doctor_commands() {
  return {{"doctor",
           "Check torch, CUDA, the GPUs, installed packages and the caches, and say what to fix",
           "opkiln doctor\nopkiln doctor --json",
           {k_json_option},
           run_doctor}};
}

}  // namespace opkiln::daemon
