// Bounds how many compilers run at once, by cores and by memory.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

#include "client/caller.hpp"

namespace opkiln::daemon {

// The cores that this process may use, or the caller's MAX_JOBS.
int job_limit(const client::Caller& caller);

// What the machine and our cgroup have left.
std::uint64_t available_memory();

class Slots {
 public:
  // Waits its turn, and holds a slot until the result is destroyed. A job that has the machine to
  // itself always runs, however much it expects to need.
  std::shared_ptr<void> acquire(int most_jobs, std::uint64_t expected_bytes);

 private:
  std::mutex m_mutex;
  std::condition_variable m_changed;
  std::uint64_t m_tickets = 0;
  std::uint64_t m_admitted = 0;
  int m_running = 0;
  std::uint64_t m_reserved_bytes = 0;
  std::uint64_t m_budget_bytes = 0;
};

}  // namespace opkiln::daemon
