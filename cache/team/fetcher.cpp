#include "cache/team/fetcher.hpp"

#include "cache/local/store.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_cooldown{60};
// For those who can spare another wait sooner than do without: prewarm, and whoever cannot compile.
constexpr std::chrono::seconds k_short_cooldown{5};
constexpr int k_insistent_timeouts = 15;

}  // namespace

void Fetcher::consult(const Access& access, bool insists, const Look& look) {
  const auto cooldown = access.prewarm || insists ? k_short_cooldown : k_cooldown;
  const Failure earlier = latest_failure(access);
  if (earlier.is_outage && Clock::now() - earlier.time < cooldown &&
      (earlier.has_insisted || !insists)) {
    return;
  }
  std::string root = Remote::of(access).root;
  try {
    const Remote remote = Remote::signed_in(access);
    root = remote.root;
    TeamStore team(
        remote,
        insists ? RetryPolicy::of(access, 3, k_insistent_timeouts) : RetryPolicy::of(access, 1, 1),
        m_local.database().directory());
    const bool has_found = look(team);
    if (earlier.is_outage) {
      note(access, {});
    }
    if (!team.rejections().empty()) {
      m_local.count(Counter::remote_rejected, std::ssize(team.rejections()));
      const std::string message = fmt::format("an entry in the remote cache {} is not used: {}",
                                              root, team.rejections().front());
      m_log(message);
      if (!has_found) {
        warn(access, message);
      }
    }
    if (!has_found && !team.remark().text.empty()) {
      report_miss(access, root, team.remark());
    }
  } catch (const RemoteFault& fault) {
    const std::string outage =
        fmt::format("cannot use the remote cache {}: {}", root, fault.what());
    note(access, {outage, Clock::now(), true, insists});
    m_local.count(Counter::remote_errors);
    m_log(outage);
    warn(access, fmt::format("{}. Going on without it for {} s.", outage, cooldown.count()));
  }
}

void Fetcher::report_miss(const Access& access, const std::string& root, const Remark& remark) {
  const std::string text =
      fmt::format("nothing came from the remote cache {}: {}", root, remark.text);
  if (latest_failure(access).text != text) {
    note(access, {text, Clock::now()});
    const bool is_made = access.remote.starts_with("file:") && publishes(access);
    if (!remark.is_usual) {
      warn(access, text + (is_made ? ". It is made at the first upload." : "."));
    }
  }
}

Fetcher::Failure Fetcher::latest_failure(const Access& access) {
  const Digest identity = Remote::identity(access);
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(m_mutex);
  std::erase_if(m_failures, [&](const auto& each) { return now - each.second.time > k_cooldown; });
  const auto found = m_failures.find(identity);
  return found == m_failures.end() ? Failure{} : found->second;
}

void Fetcher::note(const Access& access, const Failure& failure) {
  const Digest identity = Remote::identity(access);
  const std::lock_guard lock(m_mutex);
  m_failures[identity] = failure;
}

}  // namespace opkiln::cache
