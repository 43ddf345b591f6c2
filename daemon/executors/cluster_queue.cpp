#include "daemon/executors/cluster_queue.hpp"

#include "base/bounded_cache.hpp"

namespace opkiln::daemon {

std::shared_ptr<ClusterQueue> ClusterQueue::of(const Environment& settings) {
  static std::mutex mutex;
  static BoundedCache<Environment, std::shared_ptr<ClusterQueue>> queues(64);
  const std::lock_guard lock(mutex);
  auto queue = queues.find(settings).value_or(std::make_shared<ClusterQueue>());
  queues.put(settings, queue);
  return queue;
}

std::shared_ptr<void> ClusterQueue::note_running() {
  const std::lock_guard lock(m_mutex);
  ++m_running;
  return {this, [this](void*) {
            const std::lock_guard ending(m_mutex);
            --m_running;
            m_last_end = Clock::now();
          }};
}

bool ClusterQueue::is_stuck(Clock::time_point submitted, Seconds wait_limit) {
  const std::lock_guard lock(m_mutex);
  const Clock::time_point now = Clock::now();
  if (m_running == 0 && now - std::max(submitted, m_last_end) > wait_limit) {
    m_back_off_until = now + k_back_off;
  }
  return now < m_back_off_until;
}

void ClusterQueue::note_unfit(const std::string& toolchain, const std::string& node,
                              const std::string& why) {
  const std::lock_guard lock(m_mutex);
  m_unfit[{toolchain, node}] = {why, Clock::now() + k_back_off};
}

std::map<std::string, std::string> ClusterQueue::unfit_nodes(const std::string& toolchain) {
  const std::lock_guard lock(m_mutex);
  std::erase_if(m_unfit, [](auto& each) { return each.second.until < Clock::now(); });
  std::map<std::string, std::string> nodes;
  for (const auto& [what, exclusion] : m_unfit) {
    if (what.first == toolchain) {
      nodes[what.second] = exclusion.why;
    }
  }
  return nodes;
}

}  // namespace opkiln::daemon
