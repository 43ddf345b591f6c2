// Requests for whole wheels. The daemon lists, fetches and keeps them; the caller builds them, and
// decides which one fits. They cross the socket as paths.
#pragma once

#include "base/packing.hpp"

namespace opkiln::client {

struct WheelKey {
  std::string source;    // A digest of the source's contents.
  std::string settings;  // A digest of the config settings.
  std::string torch;     // "2.16.0+cu132 (git abc123)", or "none".
  std::string python;    // "cpython-311-x86_64-linux-gnu"

  OPKILN_FIELDS(source, settings, torch, python)
};

struct WheelDetails {
  std::string name;
  std::string version;
  std::string file_name;
  std::string metadata;
  std::map<std::string, std::string> variables;  // That the build read, to their values' digests.
  Words gpus;                                    // What it was built for: "sm_80", "compute_90".
  Words targets;                                 // The device code that it holds.
  int glibc = 0;
  Words cpu_features;
  bool uses_torch = false;

  OPKILN_FIELDS(name, version, file_name, metadata, variables, gpus, targets, glibc, cpu_features,
                uses_torch)
};

// The details of a wheel's record. A change to these fields needs a new format in its key.
struct StoredWheel {
  static constexpr const char* k_kind = "wheel";

  WheelKey key;
  WheelDetails details;

  OPKILN_FIELDS(key, details)
};

struct ListedWheel {
  std::string digest;
  std::uint64_t size = 0;
  bool is_local = false;
  std::uint64_t compile_ms = 0;
  WheelKey key;
  WheelDetails details;

  OPKILN_FIELDS(digest, size, is_local, compile_ms, key, details)
};

// Each request reads only the fields that it needs.
struct WheelSpec {
  WheelKey key;
  WheelDetails details;
  bool everywhere = false;  // Look in the team store too.
  std::string digest;
  std::string path;
  bool publishes = false;
  std::uint64_t compile_ms = 0;

  OPKILN_FIELDS(key, details, everywhere, digest, path, publishes, compile_ms)
};

}  // namespace opkiln::client
