#include "base/process_facts.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "base/file.hpp"
#include "base/text.hpp"

namespace opkiln::inline base {
namespace {

constexpr const char* k_cgroup_root = "/sys/fs/cgroup";

std::string kernel_file(const std::string& path) { return head_of_file(path, 4096); }

// 0 for "max", and where no line starts with `label`.
std::uint64_t number_in(const std::string& path, std::string_view label = "") {
  const std::string text = "\n" + kernel_file(path);
  const std::string rest = rest_of_line(text, "\n" + std::string(label));
  return std::strtoull(rest.c_str(), nullptr, 10);
}

// Field `number` of a stat file, counted as proc(5) does. The second, a name, may hold blanks.
std::uint64_t stat_field(const std::string& status, std::size_t number) {
  const std::vector<std::string> fields = split(status.substr(status.rfind(')') + 1), " ");
  return number - 3 < fields.size() ? std::strtoull(fields[number - 3].c_str(), nullptr, 10) : 0;
}

// Each may set a limit. A container may see only its own, in the place of the topmost.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& membership,
                                        const std::string& controller) {
  std::vector<std::string> folders;
  for (const std::string& line : split(membership, "\n")) {
    const std::size_t names = line.find(':') + 1;
    const std::size_t group = line.find(':', names);
    const std::vector<std::string> controllers = split(line.substr(names, group - names), ",");
    if (controllers.empty() || std::ranges::count(controllers, controller) > 0) {
      folders.push_back(controllers.empty() ? root : root + "/" + controller);
      for (const std::string& name : split(line.substr(group + 1), "/")) {
        folders.push_back(folders.back() + "/" + name);
      }
    }
  }
  return folders;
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

void add_usage_under(const std::string& task, Usage& usage) {
  constexpr std::array<std::size_t, 4> k_own_and_reaped_times{14, 15, 16, 17};
  constexpr std::size_t k_resident_pages = 24;
  for (const std::string& child : split(kernel_file(task + "/children"), " ")) {
    const std::string status = kernel_file("/proc/" + child + "/stat");
    for (const std::size_t field : k_own_and_reaped_times) {
      usage.ticks += stat_field(status, field);
    }
    usage.bytes += stat_field(status, k_resident_pages) * getpagesize();
    for (const std::string& thread : paths_in("/proc/" + child + "/task")) {
      add_usage_under(thread, usage);
    }
  }
}

}  // namespace

int cgroup_cores(const std::string& root, const std::string& membership) {
  int cores = INT_MAX;
  for (const std::string& folder : cgroup_folders(root, membership, "cpu")) {
    cores = std::min({cores, cores_in_quota(kernel_file(folder + "/cpu.max")),
                      cores_in_quota(kernel_file(folder + "/cpu.cfs_quota_us") +
                                     kernel_file(folder + "/cpu.cfs_period_us"))});
  }
  return cores;
}

std::uint64_t cgroup_free_memory(const std::string& root, const std::string& membership) {
  std::uint64_t bytes = UINT64_MAX;
  for (const std::string& folder : cgroup_folders(root, membership, "memory")) {
    for (const auto& [limit_file, use] :
         {std::pair("/memory.max", "anon "), std::pair("/memory.limit_in_bytes", "total_rss ")}) {
      // Not the total in use, which counts the page cache.
      if (const std::uint64_t limit = number_in(folder + limit_file)) {
        bytes = std::min(bytes, limit - std::min(limit, number_in(folder + "/memory.stat", use)));
      }
    }
  }
  return bytes;
}

int usable_cores() {
  std::array<cpu_set_t, 8> allowed{};
  sched_getaffinity(0, sizeof allowed, allowed.data());
  return std::clamp(CPU_COUNT_S(sizeof allowed, allowed.data()), 1,
                    cgroup_cores(k_cgroup_root, kernel_file("/proc/self/cgroup")));
}

std::uint64_t available_memory() {
  return std::min(number_in("/proc/meminfo", "MemAvailable:") << 10,
                  cgroup_free_memory(k_cgroup_root, kernel_file("/proc/self/cgroup")));
}

std::optional<Usage> descendant_usage(int thread) {
  Usage usage;
  add_usage_under("/proc/self/task/" + std::to_string(thread), usage);
  return usage.bytes == 0 ? std::nullopt : std::optional(usage);
}

bool forked_without_exec() {
  constexpr std::size_t k_flags_field = 9;
  constexpr unsigned k_fork_no_exec = 0x40;
  return (stat_field(kernel_file("/proc/self/stat"), k_flags_field) & k_fork_no_exec) != 0;
}

std::string boot_id() { return kernel_file("/proc/sys/kernel/random/boot_id"); }

}  // namespace opkiln::inline base
