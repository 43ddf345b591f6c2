#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace opkiln::cache {

// One caller's settings. They come with every call, since one daemon serves many jobs.
struct Access {
  std::uint64_t max_size = 0;
  std::string base_cache;
  std::string remote;
  std::string remote_token;
  std::string remote_ca;
  std::chrono::duration<double> remote_timeout{2};
  std::string signing_key;
  std::vector<std::string> trusted_keys;
  std::map<std::string, std::string, std::less<>> environment;  // For AWS_*, HOME and proxies.
  bool prewarm = false;  // Evict last, and publish also what was built earlier.
  Report warn;           // Tells the user of a fault that was survived. May be empty.
};

inline bool publishes(const Access& access) {
  return !access.remote.empty() && !access.signing_key.empty();
}

inline void warn(const Access& access, const std::string& message) {
  if (access.warn) {
    access.warn(message);
  }
}

}  // namespace opkiln::cache
