// The process that asks. The daemon reads nothing from its own environment, only from this.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::client {

using Environment = std::map<std::string, std::string, std::less<>>;

struct Cpu {
  std::string architecture;           // "x86_64" or "aarch64"
  std::vector<std::string> features;  // Sorted, and spelled as after the compilers' -m.
};

struct Caller {
  Environment environment;
  std::string directory;
  Cpu cpu;
  int glibc = 0;                          // 2036 for 2.36.
  std::vector<std::string> package_dirs;  // Python's sys.path, where wheels bring NVRTC.
  std::string python_prefix;              // sys.prefix, which may be a conda prefix.
};

// An empty variable counts as unset.
std::optional<std::string> variable(const Environment& environment, std::string_view name);

// For the Python package, which alone knows these.
void set_python_paths(std::vector<std::string> package_dirs, std::string prefix);

Caller describe_caller();

}  // namespace opkiln::client
