// One run of a compiler or a linker, as a value. Recipes make units, and only run_unit runs them.
#pragma once

#include "cache/details.hpp"
#include "daemon/build/request.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/toolchain/options.hpp"
#include "daemon/toolchain/toolchain.hpp"

namespace opkiln::daemon {

enum class UnitKind {
  object,       // One source, by $CXX or nvcc.
  header,       // torch's headers, precompiled by the embedded Clang.
  command,      // One source, by a build's own command line, which `flags` hold.
  link,         // Objects, by $CXX.
  library,      // An op's host sources, compiled and linked by the embedded Clang.
  kernel_list,  // The declarations in an op's device sources, by the embedded Clang. No artifact.
  image,        // A cubin or PTX, by NVRTC or nvcc, from sources in the scratch folder.
};

struct CompileUnit {
  UnitKind kind;
  std::string name;  // As in "cannot compile NAME".
  Toolchain toolchain;
  SourceSet set;
  Words flags;  // What the tool gets, beside the macros and folders of `set`.

  std::string architecture;  // Of the CPU.
  std::string epilogue;      // Generated code that follows the source.
  Words kernels;             // A list's instantiations, or the addresses that an image must hold.
  Words other_inputs;        // A link's objects.
  std::string directory;     // Where a link or a command runs.
  std::string output;        // If set, the artifact stays in this file.
  bool hides_warnings = false;
  bool keeps_paths = false;  // __FILE__ holds whole paths, which the key must then cover.
  bool needs_nvcc = false;   // A list is for nvcc, whether or not there is an NVRTC.

  Roots all_roots() const { return set.roots + toolchain.roots; }
  std::string source_path() const { return set.sources.at(0).place.path(set.roots); }

  OPKILN_FIELDS(kind, name, toolchain, set, flags, architecture, epilogue, kernels, other_inputs,
                directory, output, hides_warnings, keeps_paths, needs_nvcc)
};

// The tool failed, and gave this status.
struct CompileError : Error {
  CompileError(const std::string& message, int exit_status) : Error(message), status(exit_status) {}

  int status;
};

using cache::Transcript;

// A command that did not succeed.
struct CommandFailure : CompileError {
  explicit CommandFailure(Transcript said)
      : CompileError("the compiler failed", said.status), transcript(std::move(said)) {}

  Transcript transcript;
};

// The embedded Clang or NVRTC lacks something that $CXX or nvcc may have.
struct NeedsAnotherCompiler : Error {
  using Error::Error;
};

// Returns the output, with the tool's messages and all that it read, and shows its warnings. An
// image's details are the symbols of its addresses, a line each.
Built run_unit(const Session& session, const CompileUnit& unit, const ScratchDir& scratch);

// Makes a link's record cover one of its objects, so that a warm load looks at no object.
void add_to_link(Built& link, const cache::Record& object, const UncacheableReason& uncacheable,
                 const Roots& roots);

// Stands for the inputs of an object where its include search cannot be retraced.
cache::Digest preprocessed_digest(const Session& session, const CompileUnit& unit);

}  // namespace opkiln::daemon
