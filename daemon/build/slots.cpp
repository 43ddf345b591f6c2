#include "daemon/build/slots.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "client/runtime/process_facts.hpp"
#include "client/text.hpp"

namespace opkiln::daemon {
namespace {

// The rest of the first line that starts with `prefix`; empty if there is none.
std::string line_after(const std::string& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) {
      return line.substr(prefix.size());
    }
  }
  return "";
}

// 0 for "max", and for a file that is not there.
std::uint64_t number_after(const std::string& path, std::string_view prefix = "") {
  return std::strtoull(line_after(path, prefix).c_str(), nullptr, 10);
}

// Our cgroup and those above it, each of which may set a limit.
std::vector<std::string> cgroup_folders() {
  std::vector<std::string> folders{"/sys/fs/cgroup"};
  for (const std::string& name : client::split(line_after("/proc/self/cgroup", "0::"), "/")) {
    folders.push_back(folders.back() + "/" + name);
  }
  return folders;
}

}  // namespace

int job_limit(const client::Caller& caller) {
  const int asked =
      std::atoi(client::variable(caller.environment, "MAX_JOBS").value_or("").c_str());
  return asked > 0 ? asked : client::usable_cores();
}

std::uint64_t available_memory() {
  std::uint64_t bytes = number_after("/proc/meminfo", "MemAvailable:") << 10;
  for (const std::string& folder : cgroup_folders()) {
    if (const std::uint64_t limit = number_after(folder + "/memory.max")) {
      // Not memory.current, which counts the page cache.
      const std::uint64_t used = number_after(folder + "/memory.stat", "anon ");
      bytes = std::min(bytes, limit - std::min(limit, used));
    }
  }
  return bytes;
}

std::shared_ptr<void> Slots::acquire(int most_jobs, std::uint64_t expected_bytes) {
  std::unique_lock lock(m_mutex);
  const std::uint64_t ticket = m_tickets++;
  m_changed.wait(lock, [&] {
    const bool fits = m_running < most_jobs && m_reserved_bytes + expected_bytes <= m_budget_bytes;
    return ticket == m_admitted && (m_running == 0 || fits);
  });
  if (m_running == 0) {
    m_budget_bytes = available_memory();
  }
  ++m_admitted;
  ++m_running;
  m_reserved_bytes += expected_bytes;
  m_changed.notify_all();
  return {this, [this, expected_bytes](void*) {
            const std::lock_guard releasing(m_mutex);
            --m_running;
            m_reserved_bytes -= expected_bytes;
            m_changed.notify_all();
          }};
}

}  // namespace opkiln::daemon
