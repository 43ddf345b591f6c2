// Runs $CXX on a text that has been keyed, whatever its file holds by now.
#pragma once

#include <string>

#include "daemon/build/scratch_dir.hpp"
#include "daemon/host/cpu_target.hpp"
#include "daemon/host/system_compiler.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {

struct TextCompile {
  std::string action;  // What cannot be done if it fails, as in "compile scale".
  std::string path;    // Where the text is taken to stand.
  std::string text;
  std::string language = "c++";
  Words arguments;
  std::string output;
};

// Returns the files that the compiler read outside `scratch`. Throws Error with its output.
Words compile_text(const Session& session, const SystemCompiler& compiler, const TextCompile& job,
                   const ScratchDir& scratch);

// A compiler_command whose temporary files go with `scratch`.
Command scratch_command(const Session& session, const Words& command, const ScratchDir& scratch,
                        const Words& arguments);

// Those of extra_feature_flags that this compiler knows, which may be older than the CPU.
Words known_extra_flags(const Session& session, const Words& command, const CpuTarget& target);

}  // namespace opkiln::daemon
