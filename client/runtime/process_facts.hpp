// What the kernel says about this process.
#pragma once

#include <string>

namespace opkiln::client {

// By the affinity mask and the cgroup's quota.
int usable_cores();

// The tightest quota of a cgroup and those above it, or of a container under cgroup v1, rounded up.
// `membership` is the text of /proc/self/cgroup. INT_MAX if there is none.
int cgroup_cores(const std::string& root, const std::string& membership);

// Sees even a fork that came before this library was loaded.
bool forked_without_exec();

}  // namespace opkiln::client
