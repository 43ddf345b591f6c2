#include "client/protocol/caller.hpp"

#include <gnu/libc-version.h>
#include <link.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>

#include "client/protocol/cpu.hpp"
#include "client/protocol/launchers.hpp"

namespace opkiln::client {
namespace {

int running_glibc() {
  const Words version = split(gnu_get_libc_version(), ".");
  return 1000 * std::stoi(version.at(0)) + std::stoi(version.at(1));
}

std::string loaded_cxx_runtime() {
  std::string path;
  const auto look = [](dl_phdr_info* module, size_t, void* found) {
    const bool is_it = contains(module->dlpi_name, "/libstdc++.so.6");
    *static_cast<std::string*>(found) = is_it ? module->dlpi_name : "";
    return is_it ? 1 : 0;
  };
  dl_iterate_phdr(look, &path);
  return path;
}

std::uint64_t address_space_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  return limit.rlim_max == RLIM_INFINITY ? 0 : limit.rlim_max;
}

}  // namespace

std::string Caller::program(const std::string& name) const {
  return behind_launcher(find_program(name, environment, directory), environment);
}

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      environment.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  return environment;
}

Caller describe_caller() {
  // A job whose folder was deleted can still load built-ins.
  std::error_code deleted;
  const std::string directory = std::filesystem::current_path(deleted);
  return {.environment = without_launchers(current_environment()),
          .directory = deleted ? "/" : directory,
          .cpu = detect_cpu(),
          .glibc = running_glibc(),
          .cxx_runtime = loaded_cxx_runtime(),
          .address_space = address_space_limit()};
}

}  // namespace opkiln::client
