// A user's compiler flags, sorted into those that name places, which are keyed by what is found
// there, and the rest, which are keyed as text.
#pragma once

#include <string>
#include <vector>

#include "client/caller.hpp"
#include "daemon/build/key.hpp"
#include "daemon/inputs/inputs.hpp"

namespace opkiln::daemon {

struct CompileOptions {
  std::vector<std::string> flags;
  std::vector<std::string> defines;  // -D and -U, in order.
  Roots include_roots;
  std::vector<std::string> forced_includes;  // -include
  std::vector<std::string> library_dirs;
  std::vector<std::string> libraries;    // A name as after -l, an absolute path, or a -Wl switch.
  std::vector<std::string> named_files;  // Other files that flags name, such as a linker script.

  // Relative paths are taken from `directory`. A word "@file" stands for the words in that file.
  void add(const std::vector<std::string>& words, const std::string& directory);

  // Those of CPATH and its like. As explicit folders they reach every compiler alike, and are keyed
  // by what is found in them.
  void add_variable_roots(const client::Caller& caller);

  // Appends the folders in the order that compilers search them.
  void append_roots(Roots& roots) const;

  // -D, -U and -include.
  std::vector<std::string> macro_arguments() const;

  void add_to(Key& key) const;

 private:
  void add_other(const std::string& word, const std::string& directory);
};

// -I and its like for `roots`, and flags that keep them out of __FILE__.
std::vector<std::string> root_arguments(const Roots& roots);

}  // namespace opkiln::daemon
