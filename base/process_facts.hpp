// What the kernel says about this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace opkiln::inline base {

// By the affinity mask and the cgroup's quota.
int usable_cores();

// What the machine and our cgroup have left.
std::uint64_t available_memory();

// The tightest limit of a cgroup, v1 or v2, and those above it; the type's largest value if there
// is none. `membership` is the text of /proc/self/cgroup. Cores are rounded up.
int cgroup_cores(const std::string& root, const std::string& membership);
std::uint64_t cgroup_free_memory(const std::string& root, const std::string& membership);

struct Usage {
  std::uint64_t ticks = 0;  // Of CPU time.
  std::uint64_t bytes = 0;  // Resident now.
};

// Of all the processes under one of our threads. Nothing if there is none, or the kernel does not
// list them.
std::optional<Usage> descendant_usage(int thread);

// Sees even a fork that came before this library was loaded.
bool forked_without_exec();

// The same in all containers of a machine, and on no other.
std::string boot_id();

}  // namespace opkiln::inline base
