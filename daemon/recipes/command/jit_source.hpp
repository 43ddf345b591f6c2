// What makes a JIT's compile the same in any environment and workspace, and on a node that has no
// compiler. Its key holds no folder and nothing of the toolchain.
#pragma once

#include "daemon/compile/unit.hpp"
#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {

// Whether the command names the toolkit that `opkiln run` makes up where there is none, or its
// compiler is one of those. Any trusted build must then serve.
bool lacks_toolchain(const Words& command);

// Debuggers and profilers need the real folders, but TileLang always asks for line tables.
bool needs_real_folders(const CommandLine& line);

class JitSource {
 public:
  // The unit must outlast it.
  explicit JitSource(const CompileUnit& unit);

  // The folder of packages from which the source includes by whole paths, as SGLang's do; or none.
  const std::string& site_folder() const { return m_site; }

  RequestKey key(const CommandLine& line, const client::Caller& caller) const;

  // Names each header that has a whole path from site_folder() or from an include folder.
  void make_portable(cache::Record& record) const;

  // With inputs that can be checked here. `has_toolchain` says whether its headers are among them.
  cache::Record as_seen_here(cache::Record record, bool has_toolchain) const;

  // The same for all builds of this key and these headers, whichever toolchain made them.
  cache::Digest identity_of(const cache::Record& record) const;

 private:
  bool is_toolchains(const Input& input) const;

  const CompileUnit& m_unit;
  std::string m_site;
  std::vector<bool> m_is_toolchains;  // For each of the command's own folders.
};

}  // namespace opkiln::daemon
