#include "daemon/build/admission.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/build/session.hpp"
#include "daemon/build/waits.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto k_sample_interval = 100ms;
constexpr auto k_max_idle_time = 2s;

thread_local bool g_is_short_of_memory = false;

}  // namespace

bool is_short_of_memory() { return g_is_short_of_memory; }

void Admission::run(Demand demand, const std::function<void()>& checkpoint,
                    const std::function<void(const MustYield&)>& work) {
  std::unique_lock lock(m_mutex);
  const auto job =
      m_waiting.insert(m_waiting.end(), {std::move(demand), static_cast<int>(syscall(SYS_gettid))});
  lock.unlock();
  bool is_running = false;
  const std::shared_ptr<void> leave(nullptr, [&](void*) {
    const std::lock_guard leaving(m_mutex);
    (is_running ? m_running : m_waiting).erase(job);
    wake_next();
  });
  while (true) {
    await_slot(job, checkpoint);
    is_running = true;
    try {
      work([&] { return must_yield(*job); });
      learn_from(*job);
      return;
    } catch (const Abandoned&) {
      if (!job->has_yielded) {
        throw;
      }
    }
    const std::lock_guard yielding(m_mutex);
    job->peak_bytes += job->peak_bytes / 2;  // It was still growing.
    m_waiting.splice(m_waiting.begin(), m_running, job);
    is_running = false;
  }
}

void Admission::await_slot(Jobs::iterator job, const std::function<void()>& checkpoint) {
  std::unique_lock lock(m_mutex);
  while (!has_core_for(*job) || next_in_line() != job || !has_memory_for(*job)) {
    g_is_short_of_memory = has_core_for(*job) && !has_memory_for(*next_in_line());
    // Those behind the first look less often the more they are, or a long queue would take the
    // cores.
    job->wake->wait_for(lock,
                        job == m_waiting.begin() ? 50ms : 50ms + 10ms * std::ssize(m_waiting));
    lock.unlock();
    checkpoint();
    lock.lock();
  }
  if (m_running.empty()) {
    m_budget_bytes = m_free_memory() / 10 * 9;  // Jobs grow between two samples.
    m_cores = usable_cores();
  }
  job->usage = {};
  job->has_yielded = false;
  job->sampled = job->last_active = Clock::now();
  m_running.splice(m_running.end(), m_waiting, job);
  wake_next();
}

void Admission::wake_next() {
  if (const auto next = next_in_line(); next != m_waiting.end()) {
    next->wake->notify_one();
  } else if (!m_waiting.empty()) {
    m_waiting.front().wake->notify_one();
  }
}

bool Admission::must_yield(Job& job) {
  if (const auto now = Clock::now(); !job.has_yielded && now - job.sampled >= k_sample_interval) {
    const std::optional<Usage> usage = descendant_usage(job.thread);
    const std::lock_guard lock(m_mutex);
    job.sampled = now;
    job.last_active = usage && usage->ticks == job.usage.ticks ? job.last_active : now;
    job.usage = usage.value_or(Usage{});
    job.peak_bytes = std::max(job.peak_bytes, job.usage.bytes);
    std::uint64_t bytes = 0;
    std::ranges::for_each(m_running, [&](const Job& each) { bytes += each.usage.bytes; });
    job.has_yielded = bytes > m_budget_bytes && &job == &m_running.back() && m_running.size() > 1;
  }
  return job.has_yielded;
}

void Admission::learn_from(const Job& job) {
  const std::lock_guard lock(m_mutex);
  if (!job.family.empty() && job.peak_bytes > m_family_peaks.find(job.family).value_or(0)) {
    m_family_peaks.put(job.family, job.peak_bytes);
  }
}

std::uint64_t Admission::expected_bytes(const Job& job) {
  const auto learned = m_family_peaks.find(job.family);
  return std::max(job.peak_bytes, learned ? *learned + *learned / 4 : job.bytes);
}

// One that its own limit holds back is passed over. One that lacks memory is not, or it might
// never run.
Admission::Jobs::iterator Admission::next_in_line() {
  return std::ranges::find_if(m_waiting, [this](const Job& job) { return has_core_for(job); });
}

// However many jobs others have asked for, each limit gets one.
bool Admission::has_core_for(const Job& job) const {
  int awake = 0;
  int alike = 0;
  for (const Job& other : m_running) {
    if (other.takes_core && other.sampled - other.last_active < k_max_idle_time) {
      ++awake;
      alike += other.max_jobs == job.max_jobs ? 1 : 0;
    }
  }
  return !job.takes_core || alike == 0 ||
         (alike < job.max_jobs && awake < std::max(job.max_jobs, m_cores));
}

bool Admission::has_memory_for(const Job& job) {
  std::uint64_t bytes = expected_bytes(job);
  std::ranges::for_each(m_running, [&](const Job& other) { bytes += expected_bytes(other); });
  return m_running.empty() || bytes <= m_budget_bytes;
}

}  // namespace opkiln::daemon
