// Everything that the entries of a list need, as work to hand out.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "daemon/build/builder.hpp"
#include "daemon/prewarm/list.hpp"

namespace opkiln::daemon {

struct Task {
  std::string name;
  std::function<Obtained(const Session&)> obtain;
};

// Tasks that one build may serve. They run in order, on one thread of one shard.
struct Batch {
  std::uint64_t shard_key = 0;  // The same on every node. Neighbours go to different shards.
  std::vector<Task> tasks;
  // Set where the task is a kernel list: the batches of the kernels in it.
  std::function<std::vector<Batch>(const Obtained&)> follow_ups;
  bool is_for_every_shard = false;  // None can build it, so none waits for another.
};

// Kernel lists come first, and what is listed twice is there once. An op that cannot be read gives
// a task that fails.
std::vector<Batch> plan_batches(Builder& builder, const Session& session,
                                const std::vector<ListEntry>& entries);

}  // namespace opkiln::daemon
