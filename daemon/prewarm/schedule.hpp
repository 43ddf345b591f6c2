// Runs batches on all cores: builds this shard's, and fetches the others' as they appear.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "daemon/prewarm/shard.hpp"
#include "daemon/prewarm/tasks.hpp"

namespace opkiln::daemon {

struct TaskResult {
  enum State { cached, fetched, built, missing, failed };

  std::string name;
  State state = cached;
  std::string detail;                           // The toolchain, why it is missing, or the error.
  std::shared_ptr<const cache::Record> record;  // Null if it failed, is missing or is a package's.
};

struct Schedule {
  Shard shard;
  Seconds timeout{300};  // How long nothing may arrive before others' work is taken over.

  // Called one at a time. `total` grows as kernel lists come in.
  std::function<void(const TaskResult& result, size_t total)> finished;
  std::function<void(const std::string&)> note;
};

void run_batches(const Session& session, const Schedule& schedule, std::vector<Batch> batches);

}  // namespace opkiln::daemon
