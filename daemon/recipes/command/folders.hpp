// The folders of a command that differ from one build of a package to the next: pip's random ones,
// the environment's and the toolchain's. Keys and records hold only their numbers.
//
// Outside a package's build these are the toolchain's alone. A path that may reach __FILE__ is then
// part of the key, and the object is the bare compiler's to the byte.
#pragma once

#include "daemon/recipes/command/line.hpp"
#include "daemon/toolchain/toolchain.hpp"

namespace opkiln::daemon {

class CommandFolders {
 public:
  CommandFolders(const CommandLine& line, const client::Caller& caller, const Roots& roots,
                 const Toolchain& toolchain);

  // The folder of the package that is being built; empty if this is no such build.
  const std::string& package() const { return m_package; }

  // Flags that keep a package's folders out of its objects.
  const Words& prefix_maps() const { return m_prefix_maps; }

  std::string numbered(std::string_view text) const;
  std::string restored(std::string_view text) const;

 private:
  void add(const std::string& folder);
  void add_mapped(const std::string& folder, const std::string& replacement, Dialect dialect);

  std::string m_package;
  Words m_prefix_maps;
  Words m_folders;  // By number, each with a slash at its end. Some are unused, and empty.
  std::vector<std::pair<std::string, size_t>> m_aliases;  // Those, and their real paths.
};

}  // namespace opkiln::daemon
