#pragma once

#include <chrono>
#include <cstdint>

#include "base/error.hpp"
#include "base/text.hpp"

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
  Words trusted_keys;
  Environment environment;         // For AWS_*, HOME and proxies.
  std::string directory;           // Where relative paths in that start.
  std::vector<Words> aws_helpers;  // Commands that run aws_settings.py, to try in turn.
  bool prewarm = false;            // Evict last, and offer what was built earlier.
  bool offers_earlier = false;     // Only the latter.
  bool is_ahead = false;           // A prewarm or its check, for which no job waits.
  bool withholds = false;          // What is built must not be published.
  std::chrono::milliseconds withdrawal_interval = std::chrono::minutes(2);  // Between checks.
  Report warn;  // Tells the user of a fault that was survived. May be empty.
};

inline bool publishes(const Access& access) {
  return !access.remote.empty() && !access.signing_key.empty() && !access.withholds;
}

inline void warn(const Access& access, const std::string& message) {
  if (access.warn) {
    access.warn(message);
  }
}

}  // namespace opkiln::cache
