// The folders of a command that differ from one build of a package to the next: the installer's
// random ones, the environment's and the toolchain's. Keys and records hold only their numbers, and
// prefix maps keep them out of the object.
//
// Sources that stay in place get no map. Each path that may reach __FILE__ is then part of the key,
// and the object is the bare compiler's to the byte.
#pragma once

#include "daemon/compile/unit.hpp"
#include "daemon/recipes/command/package.hpp"

namespace opkiln::daemon {

class CommandFolders {
 public:
  CommandFolders(const CompileUnit& unit, const std::optional<Package>& package);
  // For a JIT's compile, in which no folder matters. `site` may be empty.
  CommandFolders(const CompileUnit& unit, const std::string& site);

  // Flags for the compiler. `scratch` is where it keeps its temporary files.
  Words prefix_maps(const std::string& scratch) const;

  // A path as the key holds it.
  std::string keyed(const std::string& path) const;

  // Messages and lists of headers as a record holds them, and back.
  std::string numbered(std::string_view text) const;
  std::string restored(std::string_view text) const;

 private:
  struct Alias {
    std::string prefix;  // A folder as it was spelled, or its real path, with a slash at the end.
    size_t number;
    std::optional<std::string> replacement;  // What objects hold in its place.
  };

  void add(const std::string& folder, std::optional<std::string> replacement);
  void sort_aliases();
  const Alias* nearest_alias(std::string_view path) const;

  Dialect m_dialect;
  Words m_folders;               // By number, each with a slash at its end. Some are unused.
  std::vector<Alias> m_aliases;  // The longest first.
};

// The real folders of the unit's source and of the files among `inputs`, but for those within the
// package and the toolchain's own.
Words folders_outside(const Package& package, const CompileUnit& unit, std::string_view inputs);

}  // namespace opkiln::daemon
