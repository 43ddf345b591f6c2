#include "cache/team/uploader.hpp"

#include <algorithm>
#include <utility>

#include "cache/local/store.hpp"
#include "cache/outgoing.hpp"
#include "cache/team/withdrawals.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_retry_interval{60};
constexpr std::size_t k_upload_threads = 8;
constexpr std::size_t k_max_lost_reports = 1000;

// Nobody's load waits for an upload, so it gets multiples of a lookup's time.
constexpr int k_upload_timeouts = 5;

}  // namespace

// One pass over a remote's queue. A key belongs to one thread, so that we do not race ourselves.
class Uploader::Batch {
 public:
  Batch(Uploader& owner, const Access& access, std::stop_token stop)
      : m_owner(owner), m_store(owner.m_store), m_access(access), m_stop(std::move(stop)) {}

  std::vector<std::string> run() {
    const std::vector<Upload> queue = read_queue();
    std::map<std::size_t, std::vector<Upload>> shares;
    for (const Upload& upload : queue) {
      shares[upload.key.bytes[0] % k_upload_threads].push_back(upload);
    }
    std::vector<std::jthread> threads;
    for (auto& share : shares) {
      threads.emplace_back([this, &share] { send_all(share.second); });
    }
    threads.clear();
    return std::move(m_failures);
  }

 private:
  // The first release queued under the address that AWS's files gave.
  std::vector<Upload> read_queue() {
    m_queues = {Remote::of(m_access).queue};
    try {
      m_root = Remote::signed_in(m_access).root;
      m_queues.insert(m_root);
    } catch (const RemoteFault&) {
      // Each upload reports it.
    }
    std::vector<Upload> queue;
    m_store.read([&](Connection& connection) {
      for (const std::string& name : m_queues) {
        append(queue, tables::uploads(connection, name));
      }
    });
    return queue;
  }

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
      m_failures.push_back(fmt::format("cannot upload {} to {}: {}", upload.label, m_root, fault));
    }
  }

  void send(const Upload& upload) {
    const SigningKey key = SigningKey::read_private(m_access.signing_key);
    const std::vector<Row> rows = m_store.rows_of_key(upload.key);
    const auto row = std::ranges::find_if(rows, [&](const Row& each) {
      return each.signature.signer.empty() && each.record->id() == upload.id;
    });
    if (row == rows.end()) {
      m_owner.note_lost(m_access, upload);
    } else if (row->record->is_shareable()) {
      publish(upload, *row, key);
    }
    m_store.write([&](Connection& connection) {
      for (const std::string& name : m_queues) {
        tables::remove_upload(connection, name, upload);
      }
    });
  }

  void publish(const Upload& upload, const Row& row, const SigningKey& key) {
    const std::optional<Outgoing> outgoing = prepare_to_share(m_store, row);
    if (!outgoing) {
      m_owner.note_lost(m_access, upload);
    } else if (outgoing->objection.empty()) {
      TeamStore team(Remote::signed_in(m_access),
                     RetryPolicy::of(m_access, k_upload_timeouts, k_upload_timeouts, m_stop),
                     m_store.database().directory());
      Trust trust(m_access);
      note(upload, row, team.publish(outgoing->record, outgoing->compressed, key, trust));
    } else if (m_access.prewarm) {
      m_owner.note_lost(m_access, upload, outgoing->objection);
    } else {
      m_owner.m_log(fmt::format("{} is not published: {}", upload.label, outgoing->objection));
    }
  }

  void note(const Upload& upload, const Row& row, TeamStore::Publication publication) {
    if (publication == TeamStore::Publication::withdrawn) {
      m_owner.note_lost(m_access, upload,
                        fmt::format("it was withdrawn (`opkiln rm --remote {:.12}` lifts that)",
                                    withdrawal_of(*row.record).id().hex()));
      // A publisher's prewarm fills bundles and images, which must not bring it back.
      if (m_access.prewarm) {
        m_store.remove(row);
      }
      return;
    }
    forget_withdrawal(m_store, upload.id);
    if (publication == TeamStore::Publication::written) {
      m_store.count(Counter::uploads);
      const std::lock_guard lock(m_owner.m_mutex);
      if (m_access.prewarm) {
        m_owner.m_published.insert(upload.id);
      }
    }
  }

  Uploader& m_owner;
  Store& m_store;
  const Access& m_access;
  std::string m_root = Remote::of(m_access).root;
  std::set<std::string> m_queues;
  std::stop_token m_stop;

  std::mutex m_mutex;
  std::vector<std::string> m_failures;
};

void Uploader::submit(const Access& access, const Record& record, bool is_queued) {
  if (is_queued) {
    ++m_queued;
    start(access);
  } else {
    note_lost(access, Upload::of(record));
  }
}

void Uploader::start(const Access& access) {
  const std::string queue = Remote::of(access).queue;
  const std::lock_guard lock(m_mutex);
  m_last_failures.try_emplace(queue);
  Access& waiting = m_waiting[access.remote] = access;
  waiting.warn = nullptr;  // The caller will be gone.
  if (!m_thread.joinable()) {
    m_thread = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }
  m_wake.notify_all();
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

void Uploader::note_lost(const Access& access, const Upload& upload, const std::string& why) {
  m_store.count(Counter::upload_errors);
  const std::lock_guard lock(m_mutex);
  if (std::vector<std::string>& lost = m_lost[access.remote]; lost.size() < k_max_lost_reports) {
    lost.push_back(fmt::format("cannot upload {}: {}", upload.label, why));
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

std::set<Digest> Uploader::published() const {
  const std::lock_guard lock(m_mutex);
  return m_published;
}

std::string Uploader::await(Clock::duration longest) {
  std::unique_lock lock(m_mutex);
  m_wake.wait_for(lock, longest, [&] { return !m_is_working && m_waiting.empty(); });
  const std::map<std::string, std::string> failures = m_last_failures;
  lock.unlock();
  std::size_t left = 0;
  std::string why;
  for (const auto& failure : failures) {
    m_store.read([&](Connection& connection) {
      const std::size_t count = tables::uploads(connection, failure.first).size();
      left += count;
      why = count == 0 || failure.second.empty() ? why : " (" + failure.second + ")";
    });
  }
  return left == 0
             ? ""
             : fmt::format(
                   "{} of this machine's uploads to the remote cache {} left{}. They go on when "
                   "it next loads an op with the signing key, and `opkiln prewarm` waits for "
                   "them.",
                   left, left == 1 ? "is" : "are", why);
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
    m_wake.notify_all();
  }
}

std::vector<std::string> Uploader::drain(const Access& access, Retry retry,
                                         const std::stop_token& stop) {
  const std::lock_guard one_at_a_time(m_draining);
  try {
    const Digest identity = Remote::identity(access);
    std::erase_if(m_paused_until, [](const auto& pause) { return pause.second <= Clock::now(); });
    if (retry == Retry::after_pause && m_paused_until.contains(identity)) {
      return {};
    }
    std::vector<std::string> failures = Batch(*this, access, stop).run();
    const std::lock_guard lock(m_mutex);
    m_last_failures[Remote::of(access).queue] = failures.empty() ? "" : failures.front();
    if (failures.empty()) {
      m_paused_until.erase(identity);
    } else {
      m_paused_until[identity] = m_next_resume[access.remote] = Clock::now() + k_retry_interval;
    }
    return failures;
  } catch (const std::runtime_error& error) {
    return {error.what()};
  }
}

}  // namespace opkiln::cache
