// What this process's compiles have shown of one cluster, allocation or partition.
#pragma once

#include <memory>
#include <mutex>

#include "base/process.hpp"

namespace opkiln::daemon {

class ClusterQueue {
 public:
  using Clock = std::chrono::steady_clock;

  // How long a stuck queue or an unfit node is left alone.
  static constexpr std::chrono::minutes k_back_off{5};

  // `settings` are the variables that say where a compile goes.
  static std::shared_ptr<ClusterQueue> of(const Environment& settings);

  // A compile counts as running until the result is destroyed.
  std::shared_ptr<void> note_running();

  // While one of ours runs the queue is moving, however long the others wait.
  bool is_stuck(Clock::time_point submitted, Seconds wait_limit);

  void note_unfit(const std::string& toolchain, const std::string& node, const std::string& why);

  // Each with the reason.
  std::map<std::string, std::string> unfit_nodes(const std::string& toolchain);

 private:
  struct Exclusion {
    std::string why;
    Clock::time_point until;
  };

  std::mutex m_mutex;
  int m_running = 0;
  Clock::time_point m_last_end;
  Clock::time_point m_back_off_until;
  std::map<std::pair<std::string, std::string>, Exclusion> m_unfit;
};

}  // namespace opkiln::daemon
