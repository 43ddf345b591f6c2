// One compile on its way through a scheduler: how long it waits, and when it is tried again.
#pragma once

#include "daemon/build/scratch_dir.hpp"
#include "daemon/build/session.hpp"
#include "daemon/executors/cluster_queue.hpp"
#include "daemon/executors/node.hpp"

namespace opkiln::daemon {

class RemoteTask {
 public:
  virtual ~RemoteTask() = default;

  // As Executor::run.
  std::string run(const std::string& toolchain);

 protected:
  struct Scheduler {
    const char* task_noun;  // "step"
    Environment settings;   // As for ClusterQueue::of.
    int free_tries = 0;     // How many unfit nodes do not count as tries.
  };

  struct Attempt {
    std::string node;   // As the scheduler names it. Empty if that is not known.
    std::string label;  // As messages name it.
    NodeReply reply;
  };

  RemoteTask(const Session& session, const Resources& resources, const std::string& request,
             Scheduler scheduler);

  // Has serve_request() read request_file() on a node that is not `excluded`.
  virtual Attempt submit(const Words& excluded) = 0;

  // For submit() to call many times a second. Throws once the compile is to wait no longer.
  void checkpoint(bool has_started);

  // Warns, and throws RunLocally.
  [[noreturn]] void give_up(const std::string& why) const;

  const Session& session() const { return m_session; }
  const Resources& resources() const { return m_resources; }
  std::string request_file() const { return m_scratch / "request"; }
  std::string reply_file() const { return m_scratch / "reply"; }

 private:
  Attempt try_once(const std::string& toolchain, Words excluded);

  const Session& m_session;
  const Scheduler m_scheduler;
  const ScratchDir m_scratch;
  const std::shared_ptr<ClusterQueue> m_queue;
  Resources m_resources;
  std::string m_last_failure;
  std::optional<ClusterQueue::Clock::time_point> m_submitted;
  std::shared_ptr<void> m_running;
};

}  // namespace opkiln::daemon
