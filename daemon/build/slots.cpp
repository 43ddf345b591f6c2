#include "daemon/build/slots.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "client/runtime/process_facts.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto k_sleep_sample = 2s;

}  // namespace

int job_limit(const client::Caller& caller) {
  const int asked =
      std::atoi(client::variable(caller.environment, "MAX_JOBS").value_or("").c_str());
  return asked > 0 ? asked : client::usable_cores();
}

std::shared_ptr<void> Slots::acquire(int most_jobs, std::uint64_t expected_bytes) {
  std::unique_lock lock(m_mutex);
  const std::uint64_t ticket = m_tickets++;
  m_changed.wait(lock, [&] { return ticket == m_admitted; });
  while (notice_sleepers(), !has_room(most_jobs, expected_bytes)) {
    m_changed.wait_for(lock, 100ms);
  }
  if (m_jobs.empty()) {
    m_budget_bytes = client::available_memory();
  }
  ++m_admitted;
  const auto job =
      m_jobs.insert(m_jobs.end(), {static_cast<int>(syscall(SYS_gettid)), expected_bytes});
  m_changed.notify_all();
  return {this, [this, job](void*) {
            const std::lock_guard releasing(m_mutex);
            m_jobs.erase(job);
            m_changed.notify_all();
          }};
}

void Slots::notice_sleepers() {
  for (Job& job : m_jobs) {
    if (Clock::now() - job.sampled >= k_sleep_sample) {
      const auto ticks = client::descendant_ticks(job.thread);
      job.is_asleep = std::exchange(job.ticks, ticks) == ticks && ticks.has_value();
      job.sampled = Clock::now();
    }
  }
}

bool Slots::has_room(int most_jobs, std::uint64_t expected_bytes) const {
  int awake = 0;
  for (const Job& job : m_jobs) {
    awake += job.is_asleep ? 0 : 1;
    expected_bytes += job.expected_bytes;
  }
  return m_jobs.empty() || (awake < most_jobs && expected_bytes <= m_budget_bytes);
}

}  // namespace opkiln::daemon
