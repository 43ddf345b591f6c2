#pragma once

#include "base/text.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

// What a machine needs in order to run an artifact. Empty or zero asks for nothing.
struct Requirements {
  std::string cpu_architecture;
  Words cpu_features;      // Sorted.
  std::string gpu_target;  // "sm_90a", or "compute_75" for PTX.
  int min_driver = 0;      // 12040 for CUDA 12.4.
  int glibc = 0;           // 2036 for 2.36.
  Words libraries;         // As libraries_needed_by gives them.

  bool operator==(const Requirements&) const = default;
};

enum class Compiler : std::uint8_t {
  embedded,
  system,  // The caller's $CXX.
  nvrtc,
  nvcc,
  nvcc_for_nvrtc,  // Where NVRTC could not. It serves callers whose own choice is NVRTC.
  foreign,         // Triton, Inductor or a package's backend, in the caller's process.
};

constexpr const char* k_wheel_kind = "wheel";

// The kind of a record whose variant lists its kernels. A key has one for each set of them.
constexpr const char* k_kernel_set = "device set";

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
  std::string toolchain;  // "NVRTC 12.4". Only for showing.
  std::uint64_t compile_ms = 0;

  std::string details;    // Of the type that its kind has. See details.hpp.
  std::string inputs;     // The headers that the compiler read, and those it found absent.
  std::string key_parts;  // What went into the key, to explain misses. See key_parts.hpp.

  // Version 1 has none of the following, nor Requirements::libraries.
  int version = 2;
  Compiler compiler = Compiler::embedded;
  std::string messages;              // The compiler's warnings.
  std::string link_inputs;           // As `inputs`, for the linker.
  std::uint64_t link_folders = 0;    // How many folders those are numbered by.
  std::vector<Digest> preprocessed;  // For each source. Zeros where `inputs` tell the whole story.

  // Version 3 adds this, and allows larger artifacts. Older releases cannot read it, so a record
  // that needs neither stays at version 2.
  bool is_withheld = false;  // From the team store, and from bundles.

  std::uint64_t max_artifact_size() const;

  // Covers key, fingerprint, target, requirements and inputs: two builds with one id are
  // interchangeable, though their bytes may differ.
  Digest id() const;

  // An earlier release's precompiled header names this machine's files.
  bool is_shareable() const { return kind != "pch" && !is_withheld; }

  bool operator==(const Record&) const = default;
};

// The bytes that are stored and signed. Decoding throws BadData.
std::string encode_record(const Record& record);
Record decode_record(std::string_view bytes);

}  // namespace opkiln::cache
