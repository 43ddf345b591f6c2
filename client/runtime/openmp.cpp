#include "client/runtime/openmp.hpp"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>

namespace opkiln::client {
namespace {

struct LoadedLibraries {
  std::string torch;
  std::string runtime;
};

// Fork waits for this. glibc leaves the lock of dl_iterate_phdr locked in a child, whose next
// dlopen would then hang.
std::mutex g_search_mutex;
unsigned long long g_loads_seen = 0;
OpenMp g_openmp;
std::atomic<bool> g_search_is_over{false};

[[maybe_unused]] const int g_search_guard =
    pthread_atfork([] { g_search_mutex.lock(); }, [] { g_search_mutex.unlock(); },
                   [] { g_search_mutex.unlock(); });

unsigned long long count_loads() {
  unsigned long long loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* count) {
        *static_cast<unsigned long long*>(count) = library->dlpi_adds;
        return 1;
      },
      &loads);
  return loads;
}

// Wheels rename their copies, as in libgomp-a34b3233.so.1.
bool is_runtime(std::string_view file) {
  const std::string_view stem = file.substr(0, file.find_first_of("-."));
  return stem == "libgomp" || stem == "libomp" || stem == "libiomp5";
}

int note_library(dl_phdr_info* library, size_t, void* found) {
  auto& libraries = *static_cast<LoadedLibraries*>(found);
  const std::string_view path = library->dlpi_name;
  const std::string_view file = path.substr(path.rfind('/') + 1);
  if (file == "libtorch_cpu.so") {
    libraries.torch = path;
  } else if (libraries.runtime.empty() && is_runtime(file)) {
    libraries.runtime = path;
  }
  return 0;
}

// The handle is kept, so that the library stays.
void* pin(const std::string& path) {
  return path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

OpenMp runtime_in(void* scope) {
  OpenMp openmp;
  openmp.max_threads = reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_max_threads"));
  if (openmp.max_threads != nullptr) {
    openmp.parallel = reinterpret_cast<decltype(openmp.parallel)>(dlsym(scope, "GOMP_parallel"));
  }
  return openmp;
}

// In the order in which the loader binds torch's own calls.
OpenMp choose_runtime(const LoadedLibraries& libraries) {
  OpenMp openmp = runtime_in(RTLD_DEFAULT);
  void* torch = pin(libraries.torch);
  for (void* scope : {torch, pin(libraries.runtime)}) {
    if (openmp.parallel == nullptr && scope != nullptr) {
      openmp = runtime_in(scope);
    }
  }
  // at::get_num_threads, which also applies torch.set_num_threads to a new thread.
  if (void* count = torch != nullptr ? dlsym(torch, "_ZN2at15get_num_threadsEv") : nullptr) {
    openmp.max_threads = reinterpret_cast<int (*)()>(count);
    openmp.is_torchs = true;
  }
  return openmp;
}

}  // namespace

OpenMp find_openmp() {
  if (g_search_is_over.load(std::memory_order_acquire)) {
    return g_openmp;
  }
  const std::lock_guard lock(g_search_mutex);
  if (const auto loads = count_loads(); loads != g_loads_seen && !g_openmp.is_torchs) {
    g_loads_seen = loads;
    LoadedLibraries libraries;
    dl_iterate_phdr(note_library, &libraries);
    g_openmp = choose_runtime(libraries);
    g_search_is_over.store(g_openmp.is_torchs, std::memory_order_release);
  }
  return g_openmp;
}

}  // namespace opkiln::client
