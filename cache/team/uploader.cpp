#include "cache/team/uploader.hpp"

#include <algorithm>
#include <utility>

#include "cache/local/store.hpp"
#include "cache/team/team_store.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_retry_interval{60};
constexpr std::size_t k_upload_threads = 4;
constexpr std::size_t k_max_lost_reports = 1000;

// Nobody's load waits for an upload, so it gets multiples of a lookup's time.
constexpr int k_stall_timeouts = 5;
constexpr int k_deadline_timeouts = 30;
constexpr std::uint64_t k_slowest_bytes_per_second = 100'000;

Patience upload_patience(const Access& access, const Record& record, const std::stop_token& stop) {
  const auto timeout = std::chrono::duration_cast<Clock::duration>(access.remote_timeout);
  const std::chrono::seconds transfer(record.artifact_size / k_slowest_bytes_per_second);
  return {Clock::now() + k_deadline_timeouts * timeout + transfer, k_stall_timeouts * timeout,
          stop};
}

}  // namespace

// One pass over a remote's queue. A key belongs to one thread, so that we do not race ourselves.
class Uploader::Batch {
 public:
  Batch(Uploader& owner, const Access& access, std::stop_token stop)
      : m_owner(owner),
        m_store(owner.m_store),
        m_access(access),
        m_remote(Remote::of(access)),
        m_stop(std::move(stop)) {}

  std::vector<std::string> run() {
    std::vector<Upload> queue;
    m_store.read(
        [&](Connection& connection) { queue = tables::uploads(connection, m_remote.root); });
    std::map<std::size_t, std::vector<Upload>> shares;
    for (Upload& upload : queue) {
      shares[upload.key.bytes[0] % k_upload_threads].push_back(std::move(upload));
    }
    std::vector<std::jthread> threads;
    for (auto& share : shares) {
      threads.emplace_back([this, &share] { send_all(share.second); });
    }
    threads.clear();
    return std::move(m_failures);
  }

 private:
  void send_all(const std::vector<Upload>& uploads) {
    // Quick refusals may concern one entry, but a store that hangs would hang for each.
    Clock::duration wasted{};
    std::string fault;
    for (const Upload& upload : uploads) {
      if (wasted < m_access.remote_timeout && !m_stop.stop_requested()) {
        const Clock::time_point start = Clock::now();
        try {
          send(upload);
          continue;
        } catch (const std::exception& error) {
          fault = error.what();
          wasted += Clock::now() - start;
          m_store.count(Counter::upload_errors, m_stop.stop_requested() ? 0 : 1);
        }
      }
      const std::lock_guard lock(m_mutex);
      m_failures.push_back(
          fmt::format("cannot upload {} to {}: {}", upload.label, m_remote.root, fault));
    }
  }

  void send(const Upload& upload) {
    const SigningKey key = SigningKey::read_private(m_access.signing_key);
    const std::vector<Row> rows = m_store.rows_of_key(upload.key);
    const auto row = std::ranges::find_if(rows, [&](const Row& each) {
      return each.signature.signer.empty() && each.record->id() == upload.id;
    });
    const auto artifact = row == rows.end() ? std::nullopt : m_store.artifact(*row);
    if (artifact) {
      TeamStore team(m_remote, upload_patience(m_access, *row->record, m_stop));
      m_store.count(Counter::uploads, team.publish(*row->record, *artifact, key) ? 1 : 0);
    } else {
      m_owner.note_lost(m_access, upload);
    }
    m_store.write(
        [&](Connection& connection) { tables::remove_upload(connection, m_remote.root, upload); });
  }

  Uploader& m_owner;
  Store& m_store;
  const Access& m_access;
  Remote m_remote;
  std::stop_token m_stop;

  std::mutex m_mutex;
  std::vector<std::string> m_failures;
};

void Uploader::start(const Access& access) {
  const std::lock_guard lock(m_mutex);
  Access& waiting = m_waiting[access.remote] = access;
  waiting.warn = nullptr;  // The caller will be gone.
  if (!m_thread.joinable()) {
    m_thread = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }
  m_wake.notify_one();
}

void Uploader::resume(const Access& access) {
  {
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(m_mutex);
    std::erase_if(m_next_resume, [&](const auto& next) { return next.second <= now; });
    if (!m_next_resume.emplace(access.remote, now + k_retry_interval).second) {
      return;
    }
  }
  start(access);
}

void Uploader::note_lost(const Access& access, const Upload& upload) {
  m_store.count(Counter::upload_errors);
  const std::lock_guard lock(m_mutex);
  if (std::vector<std::string>& lost = m_lost[access.remote]; lost.size() < k_max_lost_reports) {
    lost.push_back(fmt::format(
        "cannot upload {}: the local store could not keep it (check the disk and OPKILN_MAX_SIZE)",
        upload.label));
  }
}

std::vector<std::string> Uploader::finish(const Access& access) {
  std::vector<std::string> failures = drain(access, Retry::now, {});
  const std::lock_guard lock(m_mutex);
  if (auto lost = m_lost.extract(access.remote)) {
    failures.insert(failures.end(), lost.mapped().begin(), lost.mapped().end());
  }
  return failures;
}

bool Uploader::is_busy() const {
  const std::lock_guard lock(m_mutex);
  return m_is_working || !m_waiting.empty();
}

void Uploader::run(const std::stop_token& stop) {
  std::unique_lock lock(m_mutex);
  while (m_wake.wait(lock, stop, [&] { return !m_waiting.empty(); }) && !stop.stop_requested()) {
    const Access access = std::move(m_waiting.extract(m_waiting.begin()).mapped());
    m_is_working = true;
    lock.unlock();
    const std::vector<std::string> failures = drain(access, Retry::after_pause, stop);
    if (!failures.empty() && !stop.stop_requested()) {
      m_log(fmt::format("{} ({} failed in all)", failures.front(), failures.size()));
    }
    lock.lock();
    m_is_working = false;
  }
}

std::vector<std::string> Uploader::drain(const Access& access, Retry retry,
                                         const std::stop_token& stop) {
  const std::lock_guard one_at_a_time(m_draining);
  try {
    const Digest identity = Remote::of(access).identity();
    std::erase_if(m_paused_until, [](const auto& pause) { return pause.second <= Clock::now(); });
    if (retry == Retry::after_pause && m_paused_until.contains(identity)) {
      return {};
    }
    std::vector<std::string> failures = Batch(*this, access, stop).run();
    if (failures.empty()) {
      m_paused_until.erase(identity);
    } else {
      const std::lock_guard lock(m_mutex);
      m_paused_until[identity] = m_next_resume[access.remote] = Clock::now() + k_retry_interval;
    }
    return failures;
  } catch (const std::runtime_error& error) {
    return {error.what()};
  }
}

}  // namespace opkiln::cache
