// How each tool is asked to run a unit. run_unit does all else.
#pragma once

#include "daemon/compile/unit.hpp"
#include "daemon/compile/worker_job.hpp"
#include "daemon/inputs/tracker.hpp"

namespace opkiln::daemon {

struct ToolRun {
  const Session& session;
  const CompileUnit& unit;
  const ScratchDir& scratch;
  std::string output;
};

struct ToolResult {
  std::string messages;
  Readings readings;
  std::string signatures;
  Words cpu_features;
  std::string target;
};

using Tool = std::function<ToolResult(const ToolRun&)>;

// As run_unit, on this machine, with `tool` in place of the unit's compiler.
Built run_unit_with(const Session& session, const CompileUnit& unit, const ScratchDir& scratch,
                    const Tool& tool);

ToolResult run_cxx(const ToolRun& run);
ToolResult run_command(const ToolRun& run);
ToolResult run_linker(const ToolRun& run);
ToolResult run_embedded(const ToolRun& run);
ToolResult run_kernel_scan(const ToolRun& run);
ToolResult run_nvrtc(const ToolRun& run);
ToolResult run_nvcc(const ToolRun& run);

// Writes the preprocessed text.
void run_preprocessor(const ToolRun& run);
void preprocess_command(const ToolRun& run);

// Flags that have the assembler list what it reads, if it can; and afterwards that list.
Words assembler_listing_flags(const ToolRun& run);
void add_assemblers_readings(const ToolRun& run, const std::string& directory, Readings& readings);

// Reads declarations for another compiler: nothing of it is stored. Throws Error with Clang's
// message if the unit does not compile.
WorkerResult run_worker(const ToolRun& run, WorkerTask task, const Words& toolkit_dirs = {});

// Throws CompileError if the tool failed to `verb` the unit. Returns its messages.
std::string check_tool(const ToolRun& run, const Outcome& outcome,
                       std::string_view verb = "compile");

constexpr const char* k_nvcc_advice =
    "If this code needs nvcc or more of CUDA's headers, run `opkiln toolkit install`. "
    "nvcc is then tried where NVRTC fails, unless OPKILN_NVRTC is set.";

// The macros that an image's `flags` define, which are those inside -Xcompiler.
Words host_macros_in(const Words& flags);

// nvcc includes its runtime by itself, and -include searches for a name as #include does.
std::vector<Source> implied_includes(const CompileUnit& unit);

}  // namespace opkiln::daemon
