// What `opkiln install` is told of a build's compiles: a line of JSON for each event.
#pragma once

#include <nlohmann/json.hpp>

#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// Empty if nobody follows this build.
std::string journal_of(const client::Caller& caller);

// The install may have ended meanwhile.
void write_event(const std::string& journal, const nlohmann::json& event);

// Reports how the object of one source is obtained, in events that have the same "job" and their
// time "at", in seconds of CLOCK_MONOTONIC. A lookup that misses gives none. For one thread.
class JournalledJob {
 public:
  JournalledJob(const client::Caller& caller, std::string source);
  JournalledJob(const JournalledJob&) = delete;
  JournalledJob& operator=(const JournalledJob&) = delete;
  ~JournalledJob();

  // Copies of the session that report, and that must not outlive this. They are for
  // Builder::obtain, and for the request's `prepare` and `build`.
  Session while_waiting(Session session);
  Session while_preparing(Session session);
  Session while_compiling(Session session);

  void succeed(const Obtained& object);

 private:
  void write(nlohmann::json event) const;
  void enter(const std::string& stage, const std::string& executor = "");
  Session with_memory_reports(Session session);

  std::string m_journal;
  std::string m_source;
  std::string m_id;
  std::string m_stage;  // Empty before the first, and after the end.
  std::uint64_t m_reported_bytes = 0;
  std::chrono::steady_clock::time_point m_sampled;
};

}  // namespace opkiln::daemon
