#include "daemon/prewarm/schedule.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

// Each peer is polled that much less often the more there are, which bounds the store's load.
constexpr std::chrono::milliseconds k_poll_per_shard{50};
constexpr std::uint32_t k_most_shards_paced = 200;

class Scheduler {
 public:
  Scheduler(const Session& session, const Schedule& schedule, std::vector<Batch> batches)
      : m_session(session), m_fetch_only(session), m_schedule(schedule), m_shard(schedule.shard) {
    m_fetch_only.purpose = Purpose::check;
    admit(std::move(batches));
  }

  void work() {
    std::unique_lock lock(m_mutex);
    while (m_done < m_total) {
      const auto due = std::ranges::min_element(
          m_awaited, {}, [](const auto& awaited) { return awaited.second.next_poll; });
      if (!m_own.empty()) {
        build_next(lock);
      } else if (due == m_awaited.end()) {
        m_changed.wait(lock);
      } else if (const Time when = due->second.next_poll; Steady::now() < when) {
        m_changed.wait_until(lock, when);
      } else {
        poll_next(lock, due->first);
      }
    }
  }

 private:
  using Steady = std::chrono::steady_clock;
  using Time = Steady::time_point;
  using Lock = std::unique_lock<std::mutex>;

  // A shard, and whether these are kernel lists, which must not queue behind slower work.
  using Origin = std::pair<std::uint32_t, bool>;
  struct Awaited {
    std::deque<Batch> batches;
    Time next_poll;
  };

  void admit(std::vector<Batch> batches) {
    for (Batch& batch : batches) {
      m_total += batch.tasks.size();
      enqueue(std::move(batch));
    }
  }

  void enqueue(Batch batch) {
    const int stalls = m_stalls[m_shard.builder_of(batch.shard_key, 0)];
    const std::uint32_t builder =
        batch.is_for_every_shard ? m_shard.index : m_shard.builder_of(batch.shard_key, stalls);
    auto& queue =
        builder == m_shard.index ? m_own : m_awaited[{builder, bool(batch.follow_ups)}].batches;
    queue.push_back(std::move(batch));
    m_changed.notify_all();
  }

  static Batch take_front(std::deque<Batch>& queue) {
    Batch batch = std::move(queue.front());
    queue.pop_front();
    return batch;
  }

  void build_next(Lock& lock) {
    Batch batch = take_front(m_own);
    ++m_building;
    run(lock, batch, m_session);
    --m_building;
  }

  void poll_next(Lock& lock, Origin origin) {
    Batch batch = take_front(m_awaited[origin].batches);
    if (m_awaited[origin].batches.empty()) {
      m_awaited.erase(origin);
    }
    run(lock, batch, m_fetch_only);
    if (batch.tasks.empty()) {
      return;
    }
    enqueue(std::move(batch));
    if (const auto awaited = m_awaited.find(origin); awaited != m_awaited.end()) {
      awaited->second.next_poll =
          Steady::now() + k_poll_per_shard * std::min(m_shard.count, k_most_shards_paced);
    }
    if (m_building == 0 && m_own.empty() && Steady::now() - m_last_arrival > m_schedule.timeout) {
      take_over();
    }
  }

  // Leaves in the batch what another shard has yet to publish.
  void run(Lock& lock, Batch& batch, const Session& session) {
    while (!batch.tasks.empty()) {
      lock.unlock();
      std::vector<Batch> follow_ups;
      const TaskResult result = attempt(batch, session, follow_ups);
      lock.lock();
      if (result.state == TaskResult::missing && &session == &m_fetch_only) {
        return;
      }
      batch.tasks.erase(batch.tasks.begin());
      admit(std::move(follow_ups));
      ++m_done;
      m_last_arrival = Steady::now();
      m_schedule.finished(result, m_total);
      m_changed.notify_all();
    }
  }

  static TaskResult attempt(const Batch& batch, const Session& session,
                            std::vector<Batch>& follow_ups) {
    const Task& task = batch.tasks.front();
    try {
      const Obtained obtained = task.obtain(session);
      if (batch.follow_ups) {
        follow_ups = batch.follow_ups(obtained);
      }
      return {task.name,
              obtained.compiled           ? TaskResult::built
              : obtained.entry.is_fetched ? TaskResult::fetched
                                          : TaskResult::cached,
              obtained.entry.record->toolchain, obtained.entry.record};
    } catch (const Miss& miss) {
      return {task.name, TaskResult::missing, miss.reason};
    } catch (const std::exception& error) {
      return {task.name, TaskResult::failed, error.what()};
    }
  }

  // Stalls are counted by owner, so that its kernels, once their list is in, need no second wait.
  void take_over() {
    std::vector<Batch> late;
    std::map<std::uint32_t, size_t> owed;
    for (auto& [origin, awaited] : std::exchange(m_awaited, {})) {
      for (Batch& batch : awaited.batches) {
        owed[m_shard.builder_of(batch.shard_key, 0)] += batch.tasks.size();
        late.push_back(std::move(batch));
      }
    }
    for (const auto& [owner, count] : owed) {
      ++m_stalls[owner];
      m_schedule.note(
          fmt::format("nothing has arrived for {} s, so the other shards build what "
                      "shard {} has left ({})",
                      m_schedule.timeout.count(), owner, count));
    }
    for (Batch& batch : late) {
      enqueue(std::move(batch));
    }
    m_last_arrival = Steady::now();
  }

  const Session& m_session;
  Session m_fetch_only;  // Fetches, and never compiles.
  const Schedule& m_schedule;
  Shard m_shard;

  std::mutex m_mutex;
  std::condition_variable m_changed;
  std::deque<Batch> m_own;
  std::map<Origin, Awaited> m_awaited;
  std::map<std::uint32_t, int> m_stalls;
  Time m_last_arrival = Steady::now();
  size_t m_total = 0;
  size_t m_done = 0;
  int m_building = 0;
};

}  // namespace

void run_batches(const Session& session, const Schedule& schedule, std::vector<Batch> batches) {
  Scheduler scheduler(session, schedule, std::move(batches));
  // Shards poll the store for each other's work, and more threads would poll more.
  std::vector<std::jthread> pool(schedule.shard.count > 1 ? session.job_limit()
                                                          : session.useful_width());
  std::ranges::generate(pool, [&] { return std::jthread(&Scheduler::work, &scheduler); });
}

}  // namespace opkiln::daemon
