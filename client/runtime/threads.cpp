#include "client/runtime/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>

#include "base/process_facts.hpp"
#include "base/text.hpp"
#include "client/runtime/lazy.hpp"
#include "client/runtime/openmp.hpp"
#include "client/runtime/pool.hpp"

namespace opkiln::client {
namespace {

constexpr int k_most_pool_threads = 1024;

int default_thread_count(const Requester& requester) {
  // A call runs without the GIL, so getenv would race with a write to os.environ.
  const auto setting = variable(requester.describe().environment, "OMP_NUM_THREADS");
  if (const int asked = setting ? std::atoi(setting->c_str()) : 0; asked > 0) {
    return std::min(asked, k_most_pool_threads);
  }
  return usable_cores();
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

int thread_count(const Requester& requester) {
  if (const OpenMp openmp = find_openmp(); openmp.max_threads != nullptr) {
    return std::max(openmp.max_threads(), 1);
  }
  return g_process->default_count.get([&] { return default_thread_count(requester); });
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
