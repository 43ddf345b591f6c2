// What tests/support/driver.py and site/simulated_torch call.
#include "tests/simulator/api/entry.hpp"

using namespace simulator;

EXPORT void simulatorSetLog(const char* path) {
  const std::lock_guard lock(machine_lock());
  call_log().write_to(path);
}

EXPORT void simulatorSetFailures(const char* plan) {
  const std::lock_guard lock(machine_lock());
  plan_failures(plan);
}

EXPORT CUresult simulatorSetLaunches(const char* name) {
  return driver_call(__func__, [&] { machine().launches = launches_named(name); });
}

EXPORT u64 simulatorHostViewOffset() { return k_host_view_offset; }

EXPORT cudaError_t simulatorSleep(cudaStream_t stream) {
  return runtime_call(__func__, [&] { machine().timeline.keep_busy(machine().stream(stream)); });
}

// Puts an operator of torch's in a stream's order. `ranges` has a beginning, an end and 1 if it is
// written, for each tensor. The caller computes it, or during a capture gives `replay`, which is
// false if it fails.
EXPORT cudaError_t simulatorOperator(cudaStream_t stream, const char* name, const u64* ranges,
                                     int count, bool (*replay)()) {
  return runtime_call(__func__, [&] {
    call_log().note("operator", name);
    std::vector<Use> uses;
    for (const u64* it = ranges; it < ranges + count; it += 3) {
      uses.push_back({{it[0], it[1]}, it[2] != 0 ? Access::write : Access::read});
    }
    const auto run = [=] {
      for (const Use& use : uses) {
        machine().memory.require_holding(use.range, CUDA_ERROR_ILLEGAL_ADDRESS);
      }
      if (replay != nullptr) {
        // Python's lock is always taken before ours.
        machine_lock().unlock();
        const bool has_worked = replay();
        machine_lock().lock();
        require(has_worked, CUDA_ERROR_LAUNCH_FAILED, "an operator of the graph has failed");
      }
      return uses;
    };
    machine().timeline.submit(machine().stream(stream), {name, run});
  });
}
