#include "daemon/cli/prewarm_report.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/cli/report.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_bar_cells = 24;

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// 0 if it has no GPU code. A library that links CUDA's runtime runs on all of that major version.
int oldest_driver_of(const cache::Record& record) {
  int driver = record.requirements.min_driver;
  for (const std::string& library : record.requirements.libraries) {
    driver = std::max(driver, 1000 * std::atoi(rest_of_line(library, "libcudart.so.").c_str()));
  }
  return driver;
}

}  // namespace

PrewarmReport::PrewarmReport(const Session& session, bool as_json)
    : m_explains(session.purpose == Purpose::explain),
      m_as_json(as_json),
      m_has_bar(!m_explains && !as_json && isatty(STDOUT_FILENO) != 0 &&
                variable(session.caller.environment, "TERM") != "dumb") {
  draw_bar();
}

void PrewarmReport::add(const TaskResult& result, size_t total) {
  const std::lock_guard lock(m_mutex);
  // One missing compiler fails hundreds of kernels, each with the same paragraph.
  std::string detail = result.detail;
  if (contains(detail, "\n") && !m_first_names.emplace(detail, result.name).second) {
    detail = "as for " + m_first_names[detail];
  }
  detail += result.state == TaskResult::fetched ? ", fetched" : "";
  m_results.push_back(result);
  m_total = std::max({m_total, total, m_results.size()});
  if (!m_as_json && !(m_has_bar && result.record)) {
    erase_bar();
    fmt::print(result.state == TaskResult::failed ? stderr : stdout, "{}: {} ({})\n",
               word_for(result.state), result.name, detail);
    std::fflush(stdout);
  }
  draw_bar();
}

void PrewarmReport::add_published(std::set<cache::Digest> ids) { m_published = std::move(ids); }

size_t PrewarmReport::count(TaskResult::State state) const {
  return std::ranges::count(m_results, state, &TaskResult::state);
}

void PrewarmReport::note(const std::string& text) {
  const std::lock_guard lock(m_mutex);
  erase_bar();
  fmt::print(stderr, "opkiln: {}\n", text);
  draw_bar();
}

std::vector<TaskResult> PrewarmReport::successes() const {
  const std::lock_guard lock(m_mutex);
  return filtered(m_results, [](const TaskResult& result) { return result.record != nullptr; });
}

int PrewarmReport::finish() {
  const std::lock_guard lock(m_mutex);
  if (!m_explains && !m_as_json) {
    print_summary();
  }
  if (m_as_json) {
    nlohmann::json report = nlohmann::json::array();
    for (const TaskResult& result : m_results) {
      report.push_back({{"name", result.name},
                        {"state", word_for(result.state)},
                        {"detail", result.detail},
                        {"fetched", result.state == TaskResult::fetched},
                        {"published", result.record && m_published.contains(result.record->id())},
                        {"oldest_driver",
                         result.record && oldest_driver_of(*result.record) != 0
                             ? nlohmann::json(cuda_version_name(oldest_driver_of(*result.record)))
                             : nlohmann::json()}});
    }
    print_json(report);
  }
  return count(TaskResult::missing) + count(TaskResult::failed) == 0 ? 0 : 1;
}

// Programs that read these words know what was fetched as cached.
const char* PrewarmReport::word_for(TaskResult::State state) const {
  return (m_explains ? std::array{"hit", "hit", "built", "miss", "failed"}
                     : std::array{"cached", "cached", "built", "missing", "failed"})[state];
}

void PrewarmReport::erase_bar() const {
  if (m_has_bar) {
    fmt::print("\r\033[K");
    std::fflush(stdout);
  }
}

void PrewarmReport::draw_bar() const {
  if (m_has_bar) {
    const size_t filled = k_bar_cells * m_results.size() / std::max<size_t>(m_total, 1);
    const std::string line =
        fmt::format("[{:<{}}] {}/{} {}", std::string(filled, '#'), k_bar_cells, m_results.size(),
                    m_total, m_results.empty() ? "" : m_results.back().name);
    fmt::print("\r{}\033[K", line.substr(0, terminal_columns() - 1));
    std::fflush(stdout);
  }
}

// Builds for one GPU and several drivers stand in for each other, so each counts with its best.
std::string PrewarmReport::drivers_served() const {
  std::map<std::pair<cache::Digest, std::string>, int> oldest;
  for (const TaskResult& result : m_results) {
    if (const int driver = result.record ? oldest_driver_of(*result.record) : 0) {
      int& best =
          oldest.try_emplace({result.record->key, result.record->target}, driver).first->second;
      best = std::min(best, driver);
    }
  }
  int needed = 0;
  std::ranges::for_each(oldest, [&](auto& each) { needed = std::max(needed, each.second); });
  return needed == 0 ? ""
                     : fmt::format(" The GPU code serves drivers for CUDA {} and later.",
                                   cuda_version_name(needed));
}

void PrewarmReport::print_summary() const {
  Words counts;
  for (const auto state : {TaskResult::built, TaskResult::fetched, TaskResult::cached,
                           TaskResult::missing, TaskResult::failed}) {
    if (count(state) > 0) {
      counts.push_back(fmt::format("{} {}", count(state),
                                   state == TaskResult::fetched ? "fetched" : word_for(state)));
    }
  }
  erase_bar();
  fmt::print(m_has_bar ? stdout : stderr, "{} in {:.1f} s{}.{}\n", join(counts, ", "),
             Seconds(std::chrono::steady_clock::now() - m_start).count(),
             m_published.empty() ? "" : fmt::format(", and {} published", m_published.size()),
             drivers_served());
}

}  // namespace opkiln::daemon
