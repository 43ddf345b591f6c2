// Settings, from the caller's environment, else from its config.toml.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::client {

// Paths are absolute, and an empty string means unset.
struct Settings {
  std::string cache_dir;
  std::uint64_t max_size = std::uint64_t{5} << 30;
  std::string base_cache;
  std::string record;
  Seconds compile_timeout{1800};
  Seconds idle_timeout{600};
  Seconds remote_timeout{2};
  Seconds queue_timeout{60};
  bool no_compile = false;
  bool verbose = false;
  std::string executor = "local";
  std::string cpu;
  std::string nvrtc;
  std::string nvcc;
  std::string remote;
  std::string remote_token;
  std::string remote_ca;
  std::string signing_key;
  std::vector<std::string> trusted_keys;

  OPKILN_FIELDS(cache_dir, max_size, base_cache, record, compile_timeout, idle_timeout,
                remote_timeout, queue_timeout, executor, no_compile, verbose, cpu, nvrtc, nvcc,
                remote, remote_token, remote_ca, signing_key, trusted_keys)
};

Settings read_settings(const Caller& caller);

// OPKILN_CACHE_DIR and the rest.
std::vector<std::string> setting_variables();

}  // namespace opkiln::client
