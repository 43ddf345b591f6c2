// What prewarm and explain print: a line for each result, a bar on a terminal, or JSON at the end.
// Without JSON, prewarm ends with a summary.
#pragma once

#include <chrono>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "daemon/build/session.hpp"
#include "daemon/prewarm/schedule.hpp"

namespace opkiln::daemon {

// Safe to use from many threads.
class PrewarmReport {
 public:
  PrewarmReport(const Session& session, bool as_json);

  void add(const TaskResult& result, size_t total = 0);
  void add_published(std::set<cache::Digest> ids);
  void note(const std::string& text);

  // Those of the results so far that have a record.
  std::vector<TaskResult> successes() const;
  size_t count(TaskResult::State state) const;

  // Returns the exit status.
  int finish();

 private:
  const char* word_for(TaskResult::State state) const;
  void erase_bar() const;
  void draw_bar() const;
  std::string drivers_served() const;
  void print_summary() const;

  const bool m_explains;
  const bool m_as_json;
  const bool m_has_bar;
  const std::chrono::steady_clock::time_point m_start = std::chrono::steady_clock::now();

  mutable std::mutex m_mutex;
  std::vector<TaskResult> m_results;
  std::map<std::string, std::string> m_first_names;  // By long detail.
  std::set<cache::Digest> m_published;
  size_t m_total = 0;
};

}  // namespace opkiln::daemon
