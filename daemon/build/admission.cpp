#include "daemon/build/admission.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/process_facts.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto k_sleep_sample = 2s;

}  // namespace

int job_limit(const client::Caller& caller) {
  const int asked = std::atoi(variable(caller.environment, "MAX_JOBS").value_or("").c_str());
  return asked > 0 ? asked : usable_cores();
}

std::shared_ptr<void> Admission::enter(Demand demand, const std::function<void()>& checkpoint) {
  std::unique_lock lock(m_mutex);
  const auto job =
      m_waiting.insert(m_waiting.end(), {demand, static_cast<int>(syscall(SYS_gettid))});
  while (notice_sleepers(), next_in_line() != job || !has_memory_for(*job)) {
    m_changed.wait_for(lock, 50ms);
    lock.unlock();
    try {
      checkpoint();
    } catch (...) {
      lock.lock();
      m_waiting.erase(job);
      throw;
    }
    lock.lock();
  }
  if (m_running.empty()) {
    m_budget_bytes = available_memory();
    m_cores = usable_cores();
  }
  job->sampled = Clock::now();
  m_running.splice(m_running.end(), m_waiting, job);
  m_changed.notify_all();
  return {this, [this, job](void*) {
            const std::lock_guard releasing(m_mutex);
            m_running.erase(job);
            m_changed.notify_all();
          }};
}

bool Admission::is_short_of_memory() {
  const std::lock_guard lock(m_mutex);
  const auto next = next_in_line();
  return next != m_waiting.end() && !has_memory_for(*next);
}

void Admission::notice_sleepers() {
  for (Job& job : m_running) {
    if (Clock::now() - job.sampled >= k_sleep_sample) {
      const auto ticks = descendant_ticks(job.thread);
      job.is_asleep = std::exchange(job.ticks, ticks) == ticks && ticks.has_value();
      job.sampled = Clock::now();
    }
  }
}

// One that its own limit holds back is passed over. One that lacks memory is not, or it might
// never run.
std::list<Admission::Job>::iterator Admission::next_in_line() {
  return std::ranges::find_if(m_waiting, [this](const Job& job) { return has_core_for(job); });
}

// However many jobs others have asked for, each limit gets one.
bool Admission::has_core_for(const Job& job) const {
  int awake = 0;
  int alike = 0;
  for (const Job& other : m_running) {
    if (other.takes_core && !other.is_asleep) {
      ++awake;
      alike += other.most_jobs == job.most_jobs ? 1 : 0;
    }
  }
  return !job.takes_core || alike == 0 ||
         (alike < job.most_jobs && awake < std::max(job.most_jobs, m_cores));
}

bool Admission::has_memory_for(const Job& job) const {
  std::uint64_t bytes = job.bytes;
  std::ranges::for_each(m_running, [&](const Job& other) { bytes += other.bytes; });
  return m_running.empty() || bytes <= m_budget_bytes;
}

}  // namespace opkiln::daemon
