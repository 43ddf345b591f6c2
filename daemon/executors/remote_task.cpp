#include "daemon/executors/remote_task.hpp"

#include "cache/compression.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_most_tries = 3;

}  // namespace

RemoteTask::RemoteTask(const Session& session, const Resources& resources,
                       const std::string& request, Scheduler scheduler)
    : m_session(session),
      m_scheduler(std::move(scheduler)),
      m_scratch(session.caller),
      m_queue(ClusterQueue::of(m_scheduler.settings)),
      m_resources(resources) {
  write_file(request_file(), cache::compress(request));
}

std::string RemoteTask::run(const std::string& toolchain) {
  Words lost;
  int free_tries = m_scheduler.free_tries;
  for (int tries = 0; tries < k_most_tries; ++tries) {
    auto [node, label, reply] = try_once(toolchain, lost);
    if (reply.status == NodeReply::done) {
      m_session.trace("a {} ran on {}", m_scheduler.task_noun, label);
      return std::move(reply.text);
    }
    m_last_failure = fmt::format("on {}, {}; ", label, reply.text);
    if (reply.status == NodeReply::lost) {
      append(lost, node.empty() ? Words{} : Words{node});
    } else if (reply.status == NodeReply::unfit_node) {
      m_queue->note_unfit(toolchain, node, m_last_failure);
      tries -= free_tries-- > 0 ? 1 : 0;
    } else if (reply.status == NodeReply::out_of_memory) {
      m_resources.bytes *= 2;
    } else {
      throw RunLocally(m_last_failure);
    }
  }
  give_up("that was the last try");
}

RemoteTask::Attempt RemoteTask::try_once(const std::string& toolchain, Words excluded) {
  for (const auto& [node, why] : m_queue->unfit_nodes(toolchain)) {
    excluded.push_back(node);
    m_last_failure = m_last_failure.empty() ? why : m_last_failure;
  }
  write_file(reply_file(), "");
  m_submitted.reset();
  Attempt attempt = submit(excluded);
  m_running = nullptr;
  m_queue->note_running();  // It may have been too quick for any checkpoint.
  return attempt;
}

void RemoteTask::checkpoint(bool has_started) {
  m_session.checkpoint();
  m_submitted = m_submitted.value_or(ClusterQueue::Clock::now());
  if (has_started && !m_running) {
    m_running = m_queue->note_running();
  }
  if (!m_running && m_queue->is_stuck(*m_submitted, m_session.settings.queue_timeout)) {
    give_up(fmt::format("its queue has not moved for {:g} s (see OPKILN_QUEUE_TIMEOUT)",
                        m_session.settings.queue_timeout.count()));
  }
}

void RemoteTask::give_up(const std::string& why) const {
  m_session.access.warn(fmt::format("compiling here and not on {}: {}{}",
                                    m_session.executor->name(), m_last_failure, why));
  throw RunLocally(m_last_failure + why);
}

}  // namespace opkiln::daemon
