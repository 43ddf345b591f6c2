// All that the driver and the runtime share. One lock guards it.
#pragma once

#include <mutex>
#include <unordered_map>

#include "tests/simulator/gpu/call_log.hpp"
#include "tests/simulator/gpu/module.hpp"
#include "tests/simulator/gpu/settings.hpp"
#include "tests/simulator/gpu/streams.hpp"

namespace simulator {

// The objects of one kind that callers know by their addresses.
template <class T>
class Handles {
 public:
  explicit Handles(const char* kind) : m_kind(kind) {}

  template <class Handle>
  void give(std::shared_ptr<T> object, Handle* handle) {
    *handle = reinterpret_cast<Handle>(object.get());
    m_objects[*handle] = std::move(object);
  }

  // For an object that lives as long as the process.
  template <class Handle>
  void lend(T& object, Handle* handle) {
    give(std::shared_ptr<T>(std::shared_ptr<T>(), &object), handle);
  }

  const std::shared_ptr<T>& find(const void* handle) const {
    const auto found = m_objects.find(handle);
    require(found != m_objects.end(), CUDA_ERROR_INVALID_HANDLE, "{} is no {}", handle, m_kind);
    return found->second;
  }

  T& operator[](const void* handle) const { return *find(handle); }

  void remove(const void* handle) {
    find(handle);
    m_objects.erase(handle);
  }

 private:
  const char* m_kind;
  std::unordered_map<const void*, std::shared_ptr<T>> m_objects;
};

class Machine {
 public:
  Machine();

  const Gpu& gpu(int index) const;
  Context& primary_context(int index) { return m_contexts[gpu(index).index]; }
  Context& add_context(const Gpu& gpu, bool is_green);

  // The thread's contexts. The last is current.
  static std::vector<Context*>& context_stack();
  static Context& context();

  // Also for the handles of the default streams.
  Stream& stream(const void* handle);
  // Throws unless `owner` is the current GPU.
  static void require_current(const Gpu& owner, const char* what);

  const std::vector<Gpu> gpus = visible_gpus();
  const Checks checks = chosen_checks();
  Launches launches = launches_named(setting("SIMULATOR_LAUNCHES", "run"));
  u64 launch_count = 0;
  Memory memory;
  Timeline timeline{memory, checks.streams};
  Handles<Context> contexts{"context"};
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Handles<Module> modules{"module"};
  Handles<Kernel> kernels{"kernel"};
  Handles<Graph> graphs{"graph"};

 private:
  std::deque<Context> m_contexts;  // The primary ones come first.
};

std::mutex& machine_lock();
CallLog& call_log();

// Null until CUDA is initialised.
Machine*& existing_machine();
Machine& initialise_machine();
// Throws unless it exists.
Machine& machine();
bool is_forked_after_initialising();

}  // namespace simulator
