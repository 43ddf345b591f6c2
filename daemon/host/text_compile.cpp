#include "daemon/host/text_compile.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "client/text.hpp"
#include "daemon/files.hpp"
#include "daemon/inputs/input_watch.hpp"

namespace opkiln::daemon {
namespace {

std::string text_for_stdin(const TextCompile& job) {
  std::string name;
  for (const unsigned char byte : job.path) {
    name += fmt::format("\\{:03o}", byte);
  }
  return fmt::format("#line 1 \"{}\"\n{}", name, without_byte_order_mark(job.text));
}

}  // namespace

// The text goes in on stdin, where "includes" start from the working directory. g++ will not
// precompile a header from there.
Words compile_text(const Session& session, const SystemCompiler& compiler, const TextCompile& job,
                   const ScratchDir& scratch) {
  const std::string depfile = scratch / "text.d";
  const std::string input = scratch / "text.in";
  const bool takes_stdin = compiler.is_clang || job.language == "c++";
  Words arguments = job.arguments + Words{"-MD",
                                          "-MT",
                                          "op",
                                          "-MF",
                                          depfile,
                                          "-c",
                                          "-o",
                                          job.output,
                                          "-x",
                                          job.language,
                                          takes_stdin ? "-" : input};
  if (!compiler.is_clang) {
    arguments.emplace_back("-fno-canonical-system-headers");
  }
  Command command = scratch_command(session, compiler.command, scratch, arguments);
  command.input = input;
  write_file(command.input, text_for_stdin(job));
  const std::string folder = client::parent_of(job.path);
  command.directory = access(folder.c_str(), X_OK) == 0 ? folder : scratch.path();
  check_compiled(run(command), job.action);
  Words read = parse_depfile(read_file(depfile), command.directory);
  std::erase_if(read, [&](const std::string& path) { return path.starts_with(scratch / ""); });
  return read;
}

Command scratch_command(const Session& session, const Words& command, const ScratchDir& scratch,
                        const Words& arguments) {
  Command result = compiler_command(session, command, arguments);
  result.environment["TMPDIR"] = scratch.path();
  return result;
}

Words known_extra_flags(const Session& session, const Words& command, const CpuTarget& target) {
  const Words native =
      features_of_macros(probe_system_compiler(session, command, {"-march=native"})->macros);
  Words known = extra_feature_flags(target);
  std::erase_if(known, [&](const std::string& flag) {
    return !std::ranges::binary_search(native, flag.substr(2));
  });
  return known;
}

}  // namespace opkiln::daemon
