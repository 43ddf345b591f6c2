// A build's own command line. Only its output and its depfile go elsewhere.

#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/compile/tuned_malloc.hpp"

namespace opkiln::daemon {
namespace {

Command as_given(const ToolRun& run, const Words& more) {
  Command command{.arguments = run.unit.flags + more + Words{"-o", run.output},
                  .environment = run.session.caller.environment,
                  .directory = run.unit.directory};
  command.environment[client::k_inside_variable] = "1";
  command.environment["TMPDIR"] = run.scratch.path();  // So that a killed compiler leaves nothing.
  if (run.unit.toolchain.cuda) {
    command.environment = with_tuned_malloc(std::move(command.environment));
  }
  return command;
}

// Compilers name such a file after their output.
bool has_written_more(const ToolRun& run) {
  return std::ranges::any_of(paths_in(run.scratch.path()), [&](const std::string& path) {
    return path != run.output && path.starts_with(run.output);
  });
}

}  // namespace

ToolResult run_command(const ToolRun& run) {
  const std::string depfile = run.scratch / "opkiln_compiler.d";
  Command command = as_given(run, Words{"-MD", "-MF", depfile} + assembler_listing_flags(run));
  command.printed = run.scratch / "opkiln_printed";
  const Outcome outcome = run.session.run(command);
  Transcript said{outcome.status, client::read_output(command.printed), outcome.output};
  if (said.status != 0) {
    throw CommandFailure(said);
  }
  if (has_written_more(run)) {
    fail("{} writes more files than its object.", run.unit.name);
  }
  const Words spelled = depfile_words(client::read_output(depfile));
  said.headers = join(spelled, "\n");
  ToolResult result{.signatures = pack(said)};
  for (size_t index = 1; index < spelled.size(); ++index) {
    const std::string path = absolute(spelled[index], command.directory);
    // Such as the caller's stdin, or a name that a depfile cannot spell.
    if (is_per_process(path) || !file_stamp(path)) {
      fail("{} reads {}, which is no plain file.", run.unit.name, spelled[index]);
    }
    result.readings.files.push_back(path);
  }
  // The assembler looks in the working directory, which no key holds. It also lists the source's
  // name.
  Readings of_assembler;
  add_assemblers_readings(run, command.directory, of_assembler);
  std::erase(of_assembler.files, absolute(run.unit.name, command.directory));
  result.readings.untrackable =
      of_assembler.files.empty() ? "" : "the assembler reads " + of_assembler.files[0];
  return result;
}

void preprocess_command(const ToolRun& run) {
  check_tool(run, run.session.run(as_given(run, {"-E", "-P", "-w"})));
}

}  // namespace opkiln::daemon
