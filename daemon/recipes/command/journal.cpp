#include "daemon/recipes/command/journal.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/descriptor.hpp"
#include "base/file.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/build/waits.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::chrono::milliseconds k_between_memory_samples{250};

int this_thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

// Empty if that is no wait.
std::string awaited_in(const std::string& progress) {
  return progress.starts_with(k_waits_for_core)          ? "core"
         : progress.starts_with(k_waits_for_memory)      ? "memory"
         : progress.starts_with(k_waits_for_other_build) ? "other build"
                                                         : "";
}

}  // namespace

std::string journal_of(const client::Caller& caller) {
  return variable(caller.environment, client::k_journal_variable).value_or("");
}

void write_event(const std::string& journal, const nlohmann::json& event) {
  if (const Descriptor file(open(journal.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)); file) {
    const std::string line =
        event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    std::ignore = write(file.get(), line.data(), line.size());
  }
}

JournalledJob::JournalledJob(const client::Caller& caller, std::string source)
    : m_journal(journal_of(caller)),
      m_source(std::move(source)),
      m_id(m_journal.empty() ? "" : unique_token()) {}

JournalledJob::~JournalledJob() {
  if (!m_stage.empty()) {
    write({{"origin", "nowhere"}});
  }
}

Session JournalledJob::while_waiting(Session session) {
  session.progress = [this, progress = session.progress](const std::string& text) {
    progress(text);
    if (const std::string awaited = awaited_in(text); !awaited.empty()) {
      enter(awaited);
    }
  };
  return session;
}

// Only torch's precompiled header is prepared for long, and one job makes it for all.
Session JournalledJob::while_preparing(Session session) {
  session.progress = [this, progress = session.progress](const std::string& text) {
    progress(text);
    const std::string awaited = awaited_in(text);
    enter(awaited.empty() ? "precompiling" : awaited == "other build" ? "header" : awaited);
  };
  return with_memory_reports(std::move(session));
}

Session JournalledJob::while_compiling(Session session) {
  if (session.remote_resources) {
    enter("compiling", session.executor->name());
    return session;
  }
  enter("compiling");
  return with_memory_reports(std::move(session));
}

void JournalledJob::succeed(const Obtained& object) {
  const cache::Record& record = *object.entry.record;
  write({{"origin", object.compiled           ? "compiled"
                    : object.entry.is_fetched ? "remote cache"
                                              : "local cache"},
         {"compile ms", record.compile_ms},
         {"by Clang", record.compiler == cache::Compiler::embedded}});
  m_stage.clear();
}

void JournalledJob::write(nlohmann::json event) const {
  if (!m_journal.empty()) {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    event.update({{"job", m_id},
                  {"daemon", getpid()},
                  {"of", m_source},
                  {"at", std::chrono::duration<double>(now).count()}});
    write_event(m_journal, event);
  }
}

void JournalledJob::enter(const std::string& stage, const std::string& executor) {
  m_stage = stage;
  m_reported_bytes = 0;
  write({{"stage", stage}, {"executor", executor}});
}

// Whatever runs a compiler asks often whether it is abandoned. So may another request's thread.
Session JournalledJob::with_memory_reports(Session session) {
  if (m_journal.empty()) {
    return session;
  }
  session.is_abandoned = [this, is_abandoned = session.is_abandoned, thread = this_thread_id()] {
    const auto now = std::chrono::steady_clock::now();
    if (this_thread_id() == thread && now - m_sampled >= k_between_memory_samples) {
      m_sampled = now;
      const std::uint64_t bytes = descendant_usage(thread).value_or(Usage{}).bytes;
      // Small changes would fill the journal of a build that takes hours.
      if (std::max(bytes, m_reported_bytes) - std::min(bytes, m_reported_bytes) > bytes / 16) {
        m_reported_bytes = bytes;
        write({{"bytes", bytes}});
      }
    }
    return is_abandoned();
  };
  return session;
}

}  // namespace opkiln::daemon
