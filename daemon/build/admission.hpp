// Bounds how many compilers run at once, by cores and by memory.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "base/bounded_cache.hpp"
#include "base/process_facts.hpp"
#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

struct Demand {
  int max_jobs = 1;         // Counts the jobs that have the same limit, as the ranks of one run do.
  std::uint64_t bytes = 0;  // A guess, which holds until a job of its family has ended.
  std::string family;       // Jobs that need about as much memory as each other.
  bool takes_core = true;
};

// A job is the processes that one thread starts. One that has the machine to itself always runs,
// however much it needs. While it hangs and uses no CPU, it keeps its memory but not its core.
class Admission {
 public:
  // `work` is to ask this often, and to throw Abandoned if it says yes.
  using MustYield = std::function<bool()>;

  explicit Admission(std::function<std::uint64_t()> free_memory = available_memory)
      : m_free_memory(std::move(free_memory)) {}

  // Waits for a slot, and does the work. When the running jobs outgrow the memory, the youngest
  // yields and starts again once there is room. If `checkpoint` throws, the wait ends.
  void run(Demand demand, const std::function<void()>& checkpoint,
           const std::function<void(const MustYield&)>& work);

 private:
  using Clock = std::chrono::steady_clock;

  struct Job : Demand {
    int thread = 0;
    Usage usage;
    std::uint64_t peak_bytes = 0;
    Clock::time_point sampled;
    Clock::time_point last_active;
    bool has_yielded = false;
    std::shared_ptr<std::condition_variable> wake = std::make_shared<std::condition_variable>();
  };
  using Jobs = std::list<Job>;

  void await_slot(Jobs::iterator job, const std::function<void()>& checkpoint);
  void wake_next();
  bool must_yield(Job& job);
  void learn_from(const Job& job);
  std::uint64_t expected_bytes(const Job& job);
  Jobs::iterator next_in_line();
  bool has_core_for(const Job& job) const;
  bool has_memory_for(const Job& job);

  std::function<std::uint64_t()> m_free_memory;
  std::mutex m_mutex;
  Jobs m_waiting;
  Jobs m_running;
  BoundedCache<std::string, std::uint64_t> m_family_peaks{1024};
  std::uint64_t m_budget_bytes = 0;
  int m_cores = 0;
};

}  // namespace opkiln::daemon
