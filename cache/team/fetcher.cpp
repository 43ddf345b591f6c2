#include "cache/team/fetcher.hpp"

#include "cache/local/store.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::seconds k_cooldown{60};
// Prewarm can spare a timeout sooner than it can compile a whole matrix.
constexpr std::chrono::seconds k_prewarm_cooldown{5};

std::chrono::seconds cooldown_of(const Access& access) {
  return access.prewarm ? k_prewarm_cooldown : k_cooldown;
}

}  // namespace

std::optional<TeamEntry> Fetcher::find(const Access& access, Trust& trust, const Digest& key,
                                       const Rank& rank) {
  std::optional<TeamEntry> entry;
  consult(access, [&](TeamStore& team) {
    entry = team.find(key, trust, rank);
    return entry.has_value();
  });
  return entry;
}

std::vector<TeamRecord> Fetcher::records(const Access& access, Trust& trust, const Digest& key) {
  std::vector<TeamRecord> records;
  consult(access, [&](TeamStore& team) {
    records = team.records(key, trust);
    return !records.empty();
  });
  return records;
}

void Fetcher::consult(const Access& access, const std::function<bool(TeamStore&)>& look) {
  const Remote remote = Remote::of(access);
  if (is_cooling_down(access, remote)) {
    return;
  }
  const auto timeout = std::chrono::duration_cast<Clock::duration>(access.remote_timeout);
  TeamStore team(remote, {Clock::now() + timeout, timeout});
  bool has_found = false;
  try {
    has_found = look(team);
  } catch (const RemoteFault& fault) {
    cool_down(access, remote, fault.what());
    return;
  }
  if (!team.rejections().empty()) {
    m_counters.count(Counter::remote_rejected, std::ssize(team.rejections()));
    const std::string message = fmt::format("an entry in the team store {} is not used: {}",
                                            remote.root, team.rejections().front());
    m_log(message);
    if (!has_found) {
      warn(access, message);
    }
  }
  // A load makes several lookups, and slow misses would add up to more than one timeout.
  if (!has_found && !access.prewarm && team.deadline() - Clock::now() < timeout / 2) {
    cool_down(access, remote, "it is slow (see OPKILN_REMOTE_TIMEOUT)");
  }
}

bool Fetcher::is_cooling_down(const Access& access, const Remote& remote) {
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(m_mutex);
  std::erase_if(m_last_faults, [&](const auto& fault) { return now - fault.second > k_cooldown; });
  const auto found = m_last_faults.find(remote.identity());
  return found != m_last_faults.end() && now - found->second < cooldown_of(access);
}

void Fetcher::cool_down(const Access& access, const Remote& remote, const std::string& cause) {
  {
    const std::lock_guard lock(m_mutex);
    m_last_faults[remote.identity()] = Clock::now();
  }
  m_counters.count(Counter::remote_errors);
  const std::string message =
      fmt::format("cannot use the team store {}: {}. Going on without it for {} s.", remote.root,
                  cause, cooldown_of(access).count());
  m_log(message);
  warn(access, message);
}

}  // namespace opkiln::cache
