#include "client/caller.hpp"

#include <gnu/libc-version.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cstring>
#include <filesystem>

#include "client/cpu.hpp"

namespace opkiln::client {
namespace {

struct PythonPaths {
  std::vector<std::string> package_dirs;
  std::string prefix;

  bool operator==(const PythonPaths&) const = default;
};

// Replaced values are never freed. They are few, and a lock could be held across a fork.
std::atomic<const PythonPaths*> g_python_paths{nullptr};

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      environment.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  return environment;
}

int running_glibc() {
  const std::string_view version = gnu_get_libc_version();
  const char* end = version.data() + version.size();
  int major = 0;
  int minor = 0;
  std::from_chars(std::from_chars(version.data(), end, major).ptr + 1, end, minor);
  return major * 1000 + minor;
}

}  // namespace

std::optional<std::string> variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) {
    return std::nullopt;
  }
  return found->second;
}

void set_python_paths(std::vector<std::string> package_dirs, std::string prefix) {
  PythonPaths paths{std::move(package_dirs), std::move(prefix)};
  const PythonPaths* known = g_python_paths.load();
  if (known == nullptr || *known != paths) {
    g_python_paths.store(new PythonPaths(std::move(paths)));
  }
}

Caller describe_caller() {
  // A job whose folder was deleted can still load built-ins.
  std::error_code deleted;
  const std::string directory = std::filesystem::current_path(deleted);
  Caller caller{.environment = current_environment(),
                .directory = deleted ? "/" : directory,
                .cpu = detect_cpu(),
                .glibc = running_glibc()};
  if (const PythonPaths* paths = g_python_paths.load()) {
    caller.package_dirs = paths->package_dirs;
    caller.python_prefix = paths->prefix;
  }
  return caller;
}

}  // namespace opkiln::client
