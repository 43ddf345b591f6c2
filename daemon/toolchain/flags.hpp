// The one table of compiler options: which take a value, and what each does to a build.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

// gcc's and clang's options, or nvcc's, which users write for NVRTC too.
enum class Dialect { gnu, nvcc };

enum class Effect {
  code,            // Changes the output and nothing else, so it is keyed as text.
  host_code,       // Likewise, but only for nvcc: NVRTC has no host side.
  link,            // Likewise, and it takes the system's linker.
  side_output,     // Likewise, and it writes another file or names the output's path in it.
  macro,           // -D and -U.
  include_dir,     // -I and its like. These four are keyed by what they lead to.
  forced_include,  // -include
  library_dir,     // -L
  library,         // -l
  for_linker,      // Its value is options for the linker.
  for_compiler,    // Its value is options for the preprocessor, or for nvcc's host compiler.
  dependencies,    // Asks for a depfile. The compiler gets ours in its place.
  response_file,   // Names a file of more options.
  target,          // A GPU architecture.
  operand,         // Not an option.
  unaccounted,     // Unknown, or reads or writes files that we cannot follow. Never cached.
};

struct Flag {
  std::string name;  // Its usual spelling, such as "-I".
  Effect effect;
  std::optional<std::string> value;
  Words words;               // As it was written.
  bool is_gnu_only = false;  // nvcc does not know it, and at most forwards it.
};

// Throws Error if an option lacks its value.
std::vector<Flag> parse_flags(const Words& words, Dialect dialect);

Words words_of(const std::vector<Flag>& flags);

// Has the words of each response file in its place. A file stays named if it cannot be read, or if
// it quotes in a way that compilers of that dialect disagree on.
Words expand_response_files(const Words& words, Dialect dialect, const std::string& directory,
                            int depth = 0);

// Splits at `separators` outside double quotes, which stay. nvcc reads its lists and variables so.
Words split_outside_quotes(std::string_view text, std::string_view separators);

// The options in the value of one that passes them on.
Words passed_on_by(const Flag& flag);

// Of the last option of that name; empty if there is none.
std::string value_of(const std::vector<Flag>& flags, std::string_view name);

}  // namespace opkiln::daemon
