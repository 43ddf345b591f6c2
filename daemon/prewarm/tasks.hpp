// Everything that some ops need on some machines, as a flat list.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/requests.hpp"
#include "daemon/build/builder.hpp"
#include "daemon/cuda/toolchain.hpp"
#include "daemon/host/cpu_target.hpp"

namespace opkiln::daemon {

struct Machines {
  std::vector<CpuTarget> cpus;
  std::vector<GpuWish> gpus;
};

struct Task {
  std::string name;
  std::function<Obtained()> obtain;
};

struct TaskResult {
  enum State { cached, built, missing, failed };

  std::string name;
  State state = cached;
  std::string detail;  // The toolchain, why it is missing, or the error.
};

// The op's kernel list is obtained now, since the rest depends on it. Where that fails, so does
// the task that stands for it.
std::vector<Task> tasks_for(Builder& builder, const Session& session, const client::OpSpec& spec,
                            const Machines& machines);

// Calls `finished` for each, one at a time.
void run_tasks(const std::vector<Task>& tasks, int threads,
               const std::function<void(const TaskResult&)>& finished);

}  // namespace opkiln::daemon
