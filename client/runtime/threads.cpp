#include "client/runtime/threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "client/runtime/lazy.hpp"
#include "client/runtime/openmp.hpp"
#include "client/runtime/pool.hpp"

namespace opkiln::client {
namespace {

constexpr int k_most_pool_threads = 1024;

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
    return k_most_pool_threads;
  }
  return static_cast<int>(std::min<long>((quota + period - 1) / period, k_most_pool_threads));
}

// The tightest quota of this cgroup and those above it, or of a container under cgroup v1.
int cgroup_cores() {
  const std::string root = "/sys/fs/cgroup";
  int cores = cores_in_quota(kernel_file(root + "/cpu/cpu.cfs_quota_us") +
                             kernel_file(root + "/cpu/cpu.cfs_period_us"));
  const std::string groups = "\n" + kernel_file("/proc/self/cgroup");
  if (const std::size_t line = groups.find("\n0::"); line != groups.npos) {
    std::string group = groups.substr(line + 4, groups.find('\n', line + 1) - line - 4) + "/";
    while (!group.empty()) {
      group.resize(group.rfind('/'));
      cores = std::min(cores, cores_in_quota(kernel_file(root + group + "/cpu.max")));
    }
  }
  return cores;
}

int default_thread_count() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  if (const int asked = setting != nullptr ? std::atoi(setting) : 0; asked > 0) {
    return std::min(asked, k_most_pool_threads);
  }
  std::array<cpu_set_t, 8> allowed{};
  sched_getaffinity(0, sizeof allowed, allowed.data());
  return std::clamp(CPU_COUNT_S(sizeof allowed, allowed.data()), 1, cgroup_cores());
}

// Sees even a fork that came before this library was loaded.
bool forked_without_exec() {
  constexpr unsigned k_fork_no_exec = 0x40;
  const std::string status = kernel_file("/proc/self/stat");
  unsigned flags = 0;
  std::sscanf(status.c_str() + (status.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return (flags & k_fork_no_exec) != 0;
}

// What a forked child must not inherit.
struct ProcessThreads {
  Lazy<int> default_count;
  Lazy<bool> forked;
  Lazy<Pool> pool;
};

constinit Immortal<ProcessThreads> g_process;
bool g_saw_fork = false;

[[maybe_unused]] const int g_fork_handler = pthread_atfork(nullptr, nullptr, [] {
  g_saw_fork = true;
  // The parent's pool is abandoned: it has no threads here, and its lock may be held.
  new (&g_process.value) ProcessThreads();
});

}  // namespace

int thread_count() {
  const OpenMp openmp = find_openmp();
  return openmp.max_threads != nullptr ? std::max(openmp.max_threads(), 1)
                                       : g_process->default_count.get(default_thread_count);
}

void run_on_threads(int threads, const ThreadWork& work) {
  const OpenMp openmp = find_openmp();
  // In a forked child, libgomp waits for threads that only the parent has.
  if (openmp.parallel == nullptr || g_saw_fork || g_process->forked.get(forked_without_exec)) {
    g_process->pool.get([] { return Pool(); }).run(threads, work);
    return;
  }
  struct Team {
    const ThreadWork& work;
    std::atomic<int> joined{0};
  } team{work};
  const auto join = [](void* data) {
    Team& joining = *static_cast<Team*>(data);
    joining.work(joining.joined++);
  };
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
  openmp.parallel(join, &team, threads, 0);
}

}  // namespace opkiln::client
