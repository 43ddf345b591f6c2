// The process that asks. The daemon reads nothing from its own environment, only from this.
#pragma once

#include "base/packing.hpp"
#include "base/process.hpp"

namespace opkiln::client {

struct Cpu {
  std::string architecture;  // "x86_64" or "aarch64"
  Words features;            // Sorted, and spelled as after the compilers' -m.

  OPKILN_FIELDS(architecture, features)
};

struct Caller {
  Environment environment;
  std::string directory;
  Cpu cpu;
  int glibc = 0;              // 2036 for 2.36.
  Words package_dirs;         // Python's sys.path, where wheels bring NVRTC.
  std::string python_prefix;  // sys.prefix, which may be a conda prefix.
  std::string cxx_runtime;    // The libstdc++ that it has loaded, if any.
  // Its hard `ulimit -v` in bytes, or 0. That binds the compilers that run for it here.
  std::uint64_t address_space = 0;

  OPKILN_FIELDS(environment, directory, cpu, glibc, package_dirs, python_prefix, cxx_runtime,
                address_space)

  // Never one of our launchers. Empty if there is none.
  std::string program(const std::string& name) const;
};

Environment current_environment();

// No other thread may change the environment meanwhile. What only Python knows is left empty, and
// the launchers are left out, so that `opkiln run` changes no key.
Caller describe_caller();

}  // namespace opkiln::client
