// Bounds how many compilers run at once, by cores and by memory.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "client/caller.hpp"

namespace opkiln::daemon {

// The cores that this process may use, or the caller's MAX_JOBS.
int job_limit(const client::Caller& caller);

class Slots {
 public:
  // Waits its turn, and holds a slot until the result is destroyed. A job that has the machine to
  // itself always runs, however much it expects to need. A job is the processes that this thread
  // starts; while they hang and use no CPU, it keeps its memory but not its core.
  std::shared_ptr<void> acquire(int most_jobs, std::uint64_t expected_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    int thread = 0;
    std::uint64_t expected_bytes = 0;
    Clock::time_point sampled = Clock::now();
    std::optional<std::uint64_t> ticks = 0;
    bool is_asleep = false;
  };

  void notice_sleepers();
  bool has_room(int most_jobs, std::uint64_t expected_bytes) const;

  std::mutex m_mutex;
  std::condition_variable m_changed;
  std::uint64_t m_tickets = 0;
  std::uint64_t m_admitted = 0;
  std::list<Job> m_jobs;
  std::uint64_t m_budget_bytes = 0;
};

}  // namespace opkiln::daemon
