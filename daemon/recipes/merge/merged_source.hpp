// Writes several preprocessed .cu files as one, in which each keeps its meaning.
//
// The outside headers come first, and then each file's own declarations as the preprocessor left
// them, so no macro, include guard, __FILE__ or __COUNTER__ of one file reaches another. A
// declaration that means the same in several files is written once. Where a name does not, it gets
// a suffix, and files for which that is not possible are not merged.
#pragma once

#include "daemon/recipes/merge/source_file.hpp"

namespace opkiln::daemon {

using SourceFiles = std::vector<const SourceFile*>;
using Faults = std::map<const SourceFile*, std::string>;  // Why each cannot stay in its group.

constexpr std::string_view k_name_suffix = "_opkiln";  // A number follows it.

// Why `later` cannot follow `earlier` in one source. Empty if it can. Any files of which every two
// can may be merged.
std::string conflict_between(const SourceFile& earlier, const SourceFile& later);

struct MergedSource {
  // `spell` gives the name by which messages are to call a file.
  MergedSource(SourceFiles merged, const std::function<std::string(const std::string&)>& spell);

  // Given the passes of `text`: the files that the outside headers, now that they are together and
  // come first, do not treat as before.
  Faults changed_files(const std::vector<Pass>& passes) const;

  // How `text` has that name of one of its files.
  std::string spelling(const SourceFile& file, const std::string& name) const;

  // The symbol as it would be without the suffixes.
  std::string original_symbol(std::string symbol) const;

  SourceFiles files;
  std::string text;

 private:
  using Renames = std::map<std::string_view, std::string>;

  void choose_names();

  std::vector<Renames> m_renames;  // By file.
  std::map<std::string, std::string> m_original_names;
  // By pass and file: what the preprocessor must leave as it is.
  std::vector<Words> m_own_texts;
};

}  // namespace opkiln::daemon
