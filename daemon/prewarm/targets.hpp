// The machines to build for, as a command line or a list names them.
#pragma once

#include <string>
#include <vector>

#include "daemon/toolchain/cpu_target.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// An empty member is not named.
struct Targets {
  std::vector<Arch> archs;
  std::vector<int> drivers;
  std::vector<CpuTarget> cpus;

  // Each word may be a list itself. These throw Error.
  void add_archs(const Words& words);
  void add_drivers(const Words& words);
  void add_cpus(const Words& words);

  // With `fallback`'s members in place of those that are not named.
  Targets or_else(const Targets& fallback) const;

  // Every architecture with every driver.
  std::vector<GpuRequest> gpus() const;
};

// "x86-64-v3", or "x86-64-v3+aes+sha" if it has features beyond its level.
std::string cpu_spelling(const CpuTarget& target);

}  // namespace opkiln::daemon
