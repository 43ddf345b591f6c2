#include "client/runtime/process_facts.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <memory>

namespace opkiln::client {
namespace {

// Empty if there is no such file.
std::string kernel_file(const std::string& path) {
  std::string text(4096, '\0');
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  text.resize(file ? std::fread(text.data(), 1, text.size(), file.get()) : 0);
  return text;
}

int cores_in_quota(const std::string& quota_and_period) {
  long quota = 0;
  long period = 0;
  if (std::sscanf(quota_and_period.c_str(), "%ld %ld", &quota, &period) != 2 || quota <= 0 ||
      period <= 0) {
    return INT_MAX;
  }
  return static_cast<int>(std::min<long>((quota + period - 1) / period, INT_MAX));
}

}  // namespace

int cgroup_cores(const std::string& root, const std::string& membership) {
  int cores = cores_in_quota(kernel_file(root + "/cpu/cpu.cfs_quota_us") +
                             kernel_file(root + "/cpu/cpu.cfs_period_us"));
  const std::string groups = "\n" + membership;
  if (const std::size_t line = groups.find("\n0::"); line != groups.npos) {
    std::string group = groups.substr(line + 4, groups.find('\n', line + 1) - line - 4) + "/";
    while (!group.empty()) {
      group.resize(group.rfind('/'));
      cores = std::min(cores, cores_in_quota(kernel_file(root + group + "/cpu.max")));
    }
  }
  return cores;
}

int usable_cores() {
  std::array<cpu_set_t, 8> allowed{};
  sched_getaffinity(0, sizeof allowed, allowed.data());
  return std::clamp(CPU_COUNT_S(sizeof allowed, allowed.data()), 1,
                    cgroup_cores("/sys/fs/cgroup", kernel_file("/proc/self/cgroup")));
}

bool forked_without_exec() {
  constexpr unsigned k_fork_no_exec = 0x40;
  const std::string status = kernel_file("/proc/self/stat");
  unsigned flags = 0;
  std::sscanf(status.c_str() + (status.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return (flags & k_fork_no_exec) != 0;
}

}  // namespace opkiln::client
