// A compiler as it really is, behind any wrapper.
#pragma once

#include "daemon/build/session.hpp"
#include "daemon/inputs/inputs.hpp"
#include "daemon/toolchain/cpu_target.hpp"
#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

struct Toolchain {
  cache::Compiler compiler = cache::Compiler::system;
  std::string label;          // "gcc 12.2.0"
  cache::Digest fingerprint;  // What records state. A recipe may mix more into it.
  Roots roots;                // The include folders that it searches after the user's.

  // Of $CXX, or of nvcc's host compiler.
  Words command;  // It may be several words, as in "ccache g++".
  bool is_clang = false;
  std::string version;
  Words cpu_features;  // Those that its code may use.
  Words library_dirs;
  bool linker_lists_inputs = false;

  std::optional<CudaPlan> cuda;

  // How it was fingerprinted, to do that again.
  Words probed_flags;
  std::string language;
  cache::Digest probed;

  cache::Digest probe_again(const Session& session) const;
  bool is_unchanged(const Session& session) const { return probed == probe_again(session); }

  // Another machine takes its own digests.
  OPKILN_FIELDS(compiler, label, roots, command, is_clang, version, cpu_features, library_dirs,
                linker_lists_inputs, cuda, probed_flags, language)
};

// The Clang in opkiln-worker. What it generates for ops is covered by the key's version.
Toolchain embedded_toolchain();

// The words of $CXX, or the first usual compiler on PATH, with the program's whole path. Empty if
// there is no such program.
Words system_compiler_command(const client::Caller& caller);

// What that compiler does under `flags`, which must hold no include folders. The answer is
// remembered until one of its files changes. Throws Error if it does not work.
Toolchain system_toolchain(const Session& session, const Words& command, const Words& flags,
                           const std::string& language = "c++");

// With no roots, and nothing of a host compiler.
Toolchain cuda_toolchain(const Session& session, const CudaPlan& plan);

// With the host compiler that `flags` name or this nvcc accepts, whose roots it has. Throws Error
// if there is none.
Toolchain nvcc_toolchain(const Session& session, const CudaInstall& nvcc, const Words& flags,
                         const Words& host_flags = {});

// Those of extra_feature_flags that this compiler knows, which may be older than the CPU.
Words known_extra_flags(const Session& session, const Words& command, const CpuTarget& target);

// Whether gcc, Clang, nvcc or ccache needs that variable to run as it would for the caller.
bool is_read_by_compilers(std::string_view variable);

// In the caller's folder and environment, less what would change its output behind our back.
Command compiler_command(const Session& session, const Words& arguments,
                         const std::string& temporary_dir);

}  // namespace opkiln::daemon
