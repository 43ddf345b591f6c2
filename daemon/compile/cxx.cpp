// $CXX, as a compiler and as a linker.
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_assemblers_list = "opkiln_assembler.d";

// gcc would give its own faults the status of the user's, and Clang would warn of each linker flag.
Words cxx_and_flags(const CompileUnit& unit) {
  return unit.toolchain.command +
         Words{unit.toolchain.is_clang ? "-Wno-unused-command-line-argument" : "-pass-exit-codes"};
}

std::string folder_or(const std::string& folder, const ScratchDir& scratch) {
  return access(folder.c_str(), X_OK) == 0 ? folder : scratch.path();
}

// The text that was keyed is compiled, whatever its file holds by now. It goes in on stdin, where
// "includes" start from the working directory.
Command text_command(const ToolRun& run, const Words& action, const std::string& epilogue) {
  const CompileUnit& unit = run.unit;
  const std::string input = run.scratch / "opkiln_text";
  std::string name;
  for (const unsigned char byte : unit.source_path()) {
    name += fmt::format("\\{:03o}", byte);
  }
  // The headers beside it have whole paths only if the file is named.
  const bool is_named = unit.keeps_paths && cache::file_digest(unit.source_path()) ==
                                                cache::Digest::of(unit.set.sources[0].text);
  write_file(input, is_named
                        ? epilogue
                        : fmt::format("#line 1 \"{}\"\n{}{}", name,
                                      without_byte_order_mark(unit.set.sources[0].text), epilogue));
  Words arguments = cxx_and_flags(unit) + unit.flags + unit.set.options.macro_arguments() +
                    root_arguments(unit.all_roots(), unit.keeps_paths) + action;
  append(arguments, {"-o", run.output, "-x", "c++"});
  if (is_named) {
    append(arguments, epilogue.empty() ? Words{unit.source_path()}
                                       : Words{"-include", unit.source_path(), "-"});
  } else {
    arguments.emplace_back("-");
  }
  if (!unit.toolchain.is_clang) {
    arguments.emplace_back("-fno-canonical-system-headers");
  }
  Command command = compiler_command(run.session, arguments, run.scratch.path());
  command.input = input;
  command.directory = folder_or(parent_of(unit.source_path()), run.scratch);
  return command;
}

Words outside_of(const ScratchDir& scratch, const Words& paths) {
  return filtered(paths, [&](const std::string& path) { return !path.starts_with(scratch / ""); });
}

}  // namespace

// Clang's own assembler has no such option, and under -flto the real one runs at the link.
Words assembler_listing_flags(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const bool can_list =
      !unit.toolchain.is_clang && !unit.toolchain.cuda && !contains(join(unit.flags, " "), "-flto");
  return can_list ? Words{"-Xassembler", "--MD", "-Xassembler", run.scratch / k_assemblers_list}
                  : Words{};
}

void add_assemblers_readings(const ToolRun& run, const std::string& directory, Readings& readings) {
  const std::string list = run.scratch / k_assemblers_list;
  readings.has_assemblers = file_stamp(list).has_value();
  if (readings.has_assemblers) {
    // It also lists the name in each .file line, which it did not read.
    const auto source = file_stamp(run.unit.source_path());
    for (const std::string& path :
         outside_of(run.scratch, parse_depfile(client::read_output(list), directory))) {
      if (const auto stamp = file_stamp(path); stamp && stamp != source) {
        readings.files.push_back(path);
      }
    }
  }
}

ToolResult run_cxx(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const std::string depfile = run.scratch / "opkiln_compiler.d";
  const Words action =
      Words{"-MD", "-MT", "op", "-MF", depfile, "-c"} + assembler_listing_flags(run);
  const Command command = text_command(run, action, unit.epilogue);
  ToolResult result{check_tool(run, run.session.run(command))};
  result.readings.files =
      outside_of(run.scratch, parse_depfile(client::read_output(depfile), command.directory));
  add_assemblers_readings(run, command.directory, result.readings);
  return result;
}

void run_preprocessor(const ToolRun& run) {
  check_tool(run, run.session.run(text_command(run, {"-E", "-P"}, "")));
}

ToolResult run_linker(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const std::string depfile = run.scratch / "opkiln_linker.d";
  Words arguments = cxx_and_flags(unit) + unit.other_inputs + unit.flags + Words{"-o", run.output};
  if (unit.toolchain.linker_lists_inputs) {
    append(arguments, {"-Xlinker", "--dependency-file=" + depfile});
  }
  Command command = compiler_command(run.session, arguments, run.scratch.path());
  command.directory = folder_or(unit.directory, run.scratch);
  ToolResult result{check_tool(run, run.session.run(command), "link")};
  if (unit.toolchain.linker_lists_inputs) {
    result.readings.files = outside_of(
        run.scratch, parse_link_depfile(client::read_output(depfile), command.directory));
  }
  return result;
}

}  // namespace opkiln::daemon
