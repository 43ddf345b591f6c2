#include "daemon/cli/prewarm_report.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "daemon/cli/report.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_bar_cells = 24;

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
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
  const auto first = std::ranges::find(m_results, result.detail, &TaskResult::detail);
  const bool repeats = first != m_results.end() && result.detail.find('\n') != std::string::npos;
  const std::string detail = repeats ? "as for " + first->name : result.detail;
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

void PrewarmReport::note(const std::string& text) {
  const std::lock_guard lock(m_mutex);
  erase_bar();
  fmt::print(stderr, "opkiln: {}\n", text);
  draw_bar();
}

std::vector<TaskResult> PrewarmReport::successes() const {
  const std::lock_guard lock(m_mutex);
  std::vector<TaskResult> results = m_results;
  std::erase_if(results, [](const TaskResult& result) { return !result.record; });
  return results;
}

int PrewarmReport::finish() {
  const std::lock_guard lock(m_mutex);
  if (m_has_bar) {
    print_summary();
  }
  if (m_as_json) {
    nlohmann::json report = nlohmann::json::array();
    for (const TaskResult& result : m_results) {
      report.push_back(
          {{"name", result.name}, {"state", word_for(result.state)}, {"detail", result.detail}});
    }
    print_json(report);
  }
  return std::ranges::all_of(m_results, [](auto& result) { return bool(result.record); }) ? 0 : 1;
}

const char* PrewarmReport::word_for(TaskResult::State state) const {
  return (m_explains ? std::array{"hit", "built", "miss", "failed"}
                     : std::array{"cached", "built", "missing", "failed"})[state];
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

void PrewarmReport::print_summary() const {
  Words counts;
  for (const auto state :
       {TaskResult::built, TaskResult::cached, TaskResult::missing, TaskResult::failed}) {
    if (const auto count = std::ranges::count(m_results, state, &TaskResult::state)) {
      counts.push_back(fmt::format("{} {}", count, word_for(state)));
    }
  }
  erase_bar();
  fmt::print("{} in {:.1f} s\n", join(counts, ", "),
             Seconds(std::chrono::steady_clock::now() - m_start).count());
}

}  // namespace opkiln::daemon
