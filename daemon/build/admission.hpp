// Bounds how many compilers run at once, by cores and by memory.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

// The cores that this process may use, or the caller's MAX_JOBS.
int job_limit(const client::Caller& caller);

struct Demand {
  int most_jobs = 1;  // Counts the jobs that have the same limit, as the ranks of one run do.
  std::uint64_t bytes = 0;
  bool takes_core = true;
};

class Admission {
 public:
  // Waits its turn, and holds its share until the result is destroyed. A job that has the machine
  // to itself always runs, however much it expects to need. A job is the processes that this thread
  // starts; while they hang and use no CPU, it keeps its memory but not its core. If `checkpoint`
  // throws, the wait ends.
  std::shared_ptr<void> enter(Demand demand, const std::function<void()>& checkpoint);

  // Whether a job waits for memory alone.
  bool is_short_of_memory();

 private:
  using Clock = std::chrono::steady_clock;

  struct Job : Demand {
    int thread = 0;
    Clock::time_point sampled;
    std::optional<std::uint64_t> ticks = 0;
    bool is_asleep = false;
  };

  void notice_sleepers();
  std::list<Job>::iterator next_in_line();
  bool has_core_for(const Job& job) const;
  bool has_memory_for(const Job& job) const;

  std::mutex m_mutex;
  std::condition_variable m_changed;
  std::list<Job> m_waiting;
  std::list<Job> m_running;
  std::uint64_t m_budget_bytes = 0;
  int m_cores = 0;
};

}  // namespace opkiln::daemon
