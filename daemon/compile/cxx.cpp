// $CXX, as a compiler and as a linker.
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

// gcc would give its own faults the status of the user's, and Clang would warn of each linker flag.
Words cxx_and_flags(const CompileUnit& unit) {
  return unit.toolchain.command +
         Words{unit.toolchain.is_clang ? "-Wno-unused-command-line-argument" : "-pass-exit-codes"};
}

std::string folder_or(const std::string& folder, const ScratchDir& scratch) {
  return access(folder.c_str(), X_OK) == 0 ? folder : scratch.path();
}

// The text that was keyed is compiled, whatever its file holds by now. It goes in on stdin, where
// "includes" start from the working directory. g++ will not precompile a header from there.
Command text_command(const ToolRun& run, const Words& step, const std::string& epilogue) {
  const CompileUnit& unit = run.unit;
  const bool is_header = unit.step == Step::header;
  const std::string input = run.scratch / "opkiln_text";
  std::string name;
  for (const unsigned char byte : unit.source_path()) {
    name += fmt::format("\\{:03o}", byte);
  }
  write_file(input, fmt::format("#line 1 \"{}\"\n{}{}", name,
                                without_byte_order_mark(unit.set.sources[0].text), epilogue));
  Words arguments = cxx_and_flags(unit) + unit.flags + unit.set.options.macro_arguments() +
                    root_arguments(unit.all_roots()) + step;
  append(arguments, {"-o", run.output, "-x", is_header ? "c++-header" : "c++",
                     is_header && !unit.toolchain.is_clang ? input : "-"});
  if (!unit.toolchain.is_clang) {
    arguments.emplace_back("-fno-canonical-system-headers");
  }
  Command command = compiler_command(run.session, arguments, run.scratch.path());
  command.input = input;
  command.directory = folder_or(parent_of(unit.source_path()), run.scratch);
  return command;
}

Words outside_of(const ScratchDir& scratch, Words paths) {
  std::erase_if(paths, [&](const std::string& path) { return path.starts_with(scratch / ""); });
  return paths;
}

}  // namespace

ToolResult run_cxx(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const std::string depfile = run.scratch / "opkiln_compiler.d";
  const std::string assemblers = run.scratch / "opkiln_assembler.d";
  Words step{"-MD", "-MT", "op", "-MF", depfile, "-c"};
  if (!unit.precompiled.empty()) {
    append(step, {"-include", unit.precompiled});
  }
  // Clang's own assembler has no such option, and under -flto the real one runs at the link.
  const bool asks_assembler = !unit.toolchain.is_clang && unit.step == Step::object &&
                              !contains(join(unit.flags, " "), "-flto");
  if (asks_assembler) {
    append(step, {"-Xassembler", "--MD", "-Xassembler", assemblers});
  }
  const Command command = text_command(run, step, unit.epilogue);
  ToolResult result{check_tool(run, run.session.run(command))};
  Words read = parse_depfile(client::read_output(depfile), command.directory);
  result.readings.has_assemblers = asks_assembler && file_stamp(assemblers);
  if (result.readings.has_assemblers) {
    // It also lists the name in each .file line, which it did not read.
    std::ranges::copy_if(
        parse_depfile(client::read_output(assemblers), command.directory), std::back_inserter(read),
        [&](const std::string& path) { return path != unit.source_path() && file_stamp(path); });
  }
  result.readings.files = outside_of(run.scratch, std::move(read));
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
