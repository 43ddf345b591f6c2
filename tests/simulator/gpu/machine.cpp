#include "tests/simulator/gpu/machine.hpp"

#include <pthread.h>

namespace simulator {
namespace {

bool g_is_forked = false;

}  // namespace

Machine::Machine() {
  require(!gpus.empty(), CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected");
  for (const Gpu& each : gpus) {
    add_context(each, false);
  }
}

const Gpu& Machine::gpu(int index) const {
  require(index >= 0 && index < std::ssize(gpus), CUDA_ERROR_INVALID_DEVICE,
          "invalid device ordinal");
  return gpus[index];
}

Context& Machine::add_context(const Gpu& gpu, bool is_green) {
  Context& added = m_contexts.emplace_back(Context{gpu, is_green});
  added.legacy_stream = &timeline.add_stream(added, false);
  return added;
}

// Calls go on while threads and the process end, so nothing here is ever destroyed.
std::vector<Context*>& Machine::context_stack() {
  thread_local auto& stack = *new std::vector<Context*>();
  return stack;
}

Context& Machine::context() {
  require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT,
          "this thread has no current context");
  return *context_stack().back();
}

Stream& Machine::stream(const void* handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    return *context().legacy_stream;
  }
  if (handle != CU_STREAM_PER_THREAD) {
    return streams[handle];
  }
  thread_local auto& own = *new std::map<const Context*, Stream*>();
  Stream*& found = own[&context()];
  found = found != nullptr ? found : &timeline.add_stream(context(), true);
  return *found;
}

void Machine::require_current(const Gpu& owner, const char* what) {
  require(&owner == &context().gpu, CUDA_ERROR_INVALID_HANDLE, "a {} of GPU {} is used on GPU {}",
          what, owner.index, context().gpu.index);
}

std::mutex& machine_lock() {
  static auto& lock = *new std::mutex();
  return lock;
}

CallLog& call_log() {
  static CallLog& log = *[] {
    auto* made = new CallLog();
    made->write_to(setting("SIMULATOR_LOG"));
    return made;
  }();
  return log;
}

Machine*& existing_machine() {
  static Machine* existing = nullptr;
  return existing;
}

Machine& initialise_machine() {
  if (existing_machine() == nullptr) {
    existing_machine() = new Machine();
    pthread_atfork(nullptr, nullptr, [] { g_is_forked = true; });
  }
  return *existing_machine();
}

Machine& machine() {
  require(existing_machine() != nullptr, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
  return *existing_machine();
}

bool is_forked_after_initialising() { return g_is_forked; }

}  // namespace simulator
