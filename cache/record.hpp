#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cache/digest.hpp"

namespace opkiln::cache {

// What a machine needs in order to run an artifact. Empty or zero asks for nothing.
struct Requirements {
  std::string cpu_architecture;
  std::vector<std::string> cpu_features;  // Sorted.
  std::string gpu_target;                 // "sm_90a", or "compute_75" for PTX.
  int min_driver = 0;                     // 12040 for CUDA 12.4.
  int glibc = 0;                          // 2036 for 2.36.

  bool operator==(const Requirements&) const = default;
};

// One build. A key has a record for each target, toolchain and set of headers it was built with,
// so that one lookup finds everything that might serve.
struct Record {
  Digest key;
  Digest fingerprint;  // Of the toolchain.
  Digest artifact;
  std::uint64_t artifact_size = 0;
  Requirements requirements;

  std::string op;         // "cpu_adam"
  std::string kind;       // "host", "device", ...
  std::string variant;    // A kernel instantiation, a source file's name, or empty.
  std::string target;     // "x86-64-v3", "sm_90"
  std::string toolchain;  // "NVRTC 12.4"
  std::uint64_t compile_ms = 0;

  // Bytes that only the builder understands.
  std::string signatures;
  std::string inputs;     // The headers that the compiler read, and those it found absent.
  std::string key_parts;  // What went into the key, to explain misses.

  // Covers key, fingerprint, target, requirements and inputs: two builds with one id are
  // interchangeable, though their bytes may differ.
  Digest id() const;

  // A precompiled header names this machine's files, so it is never uploaded or exported.
  bool is_shareable() const { return kind != "pch"; }

  bool operator==(const Record&) const = default;
};

// The bytes that are stored and signed. Decoding throws BadData.
std::string encode_record(const Record& record);
Record decode_record(std::string_view bytes);

}  // namespace opkiln::cache
