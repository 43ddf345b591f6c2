// A user's sources and flags. Flags that name places are keyed by what is found there, and the rest
// as text.
#pragma once

#include "client/protocol/caller.hpp"
#include "daemon/build/key.hpp"
#include "daemon/inputs/inputs.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

struct CompileOptions {
  CompileOptions() = default;
  explicit CompileOptions(Dialect of) : dialect(of) {}

  Dialect dialect = Dialect::gnu;
  Words flags;
  Words defines;  // -D and -U, in order.
  Roots include_roots;
  Words forced_includes;
  Words library_dirs;
  Words libraries;    // A name as after -l, an absolute path, or a -Wl switch.
  Words named_files;  // Other files that flags name, such as a linker script.
  Words linker_dirs;  // The -L and -l among the options that `flags` pass on to the linker.
  Words linker_libraries;
  std::string depfile;  // -MF
  std::string depfile_target;
  std::string unaccounted;  // An option whose effect no key can cover, if there is one.
  bool needs_system_linker = false;

  // Relative paths are taken from `directory`.
  void add(const Words& words, const std::string& directory);

  // "-DN=4" or "-UN".
  void add_macro(std::string macro);

  // Those of CPATH and its like. As explicit folders they reach every compiler alike, and are keyed
  // by what is found in them.
  void add_variable_roots(const client::Caller& caller, bool is_c = false);

  // The folders in the order that compilers search them.
  Roots roots() const;

  // -D, -U and -include.
  Words macro_arguments() const;

  void add_to(RequestKey& key) const;

  OPKILN_FIELDS(dialect, flags, defines, include_roots, forced_includes, library_dirs, libraries,
                named_files, linker_dirs, linker_libraries, depfile, depfile_target, unaccounted,
                needs_system_linker)

 private:
  void add_include_dirs(const Flag& flag, const std::string& directory);
  void add_as_text(const Flag& flag, const std::string& directory);
  void add_operand(const Flag& flag, const std::string& directory);
  void add_passed_on(const Flag& flag, const std::string& directory);
  void add_for_linker(const Flag& flag, const std::string& directory);

  std::string m_open_linker_option;  // One whose value comes with the next -Xlinker.
};

struct SourceSet {
  std::vector<Source> sources;  // Read once, so that what is keyed is what is compiled.
  Roots roots;
  CompileOptions options;

  RequestKey key(std::string_view kind) const;
  std::string folders() const;

  // For BuildRequest::present_inputs.
  std::string present_inputs() const;

  // Writes the depfile that the flags ask for, from the inputs of a record.
  void give_depfile(std::string_view inputs, const Roots& their_roots) const;

  OPKILN_FIELDS(sources, roots, options)
};

// -I and its like for `roots`, and unless it `keeps_paths`, flags that keep them out of __FILE__.
Words root_arguments(const Roots& roots, bool keeps_paths = false);

}  // namespace opkiln::daemon
