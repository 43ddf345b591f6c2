// The Clang and LLD in opkiln-worker.
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"

namespace opkiln::daemon {

WorkerResult run_worker(const ToolRun& run, WorkerTask task, const Words& toolkit_dirs) {
  const CompileUnit& unit = run.unit;
  WorkerJob job{.task = task,
                .architecture = unit.architecture,
                .arguments = unit.flags + unit.set.options.macro_arguments() +
                             root_arguments(unit.set.roots, unit.keeps_paths),
                .library = run.output,
                .kernels = unit.kernels,
                .toolkit_dirs = toolkit_dirs};
  for (const Source& source : unit.set.sources) {
    job.sources.push_back({source.place.path(unit.set.roots), source.text});
  }
  run.session.trace("giving the embedded Clang {} {}", quote_words(job.arguments),
                    unit.source_path());
  const Words files{run.scratch / "opkiln_job", run.scratch / "opkiln_result"};
  write_file(files[0], pack(job));
  check_tool(run, run.session.run({.arguments = Words{client::installation().worker()} + files,
                                   .directory = run.scratch.path()}));
  auto result = unpack<WorkerResult>(client::read_output(files[1]));
  if (!result.error.empty()) {
    fail("cannot compile {}:\n{}", unit.name, result.error);
  }
  if (!result.needs_system_compiler.empty()) {
    throw NeedsAnotherCompiler(result.needs_system_compiler);
  }
  return result;
}

ToolResult run_embedded(const ToolRun& run) {
  WorkerResult result = run_worker(run, WorkerTask::build_host);
  return {result.warnings,
          {.files = result.files_read, .header_tests = result.header_tests},
          pack(result.functions),
          features_of_macros(result.macros)};
}

}  // namespace opkiln::daemon
