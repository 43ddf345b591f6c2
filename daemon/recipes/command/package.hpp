// The Python package whose build a compile is part of.
#pragma once

#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {

struct Package {
  std::string name;  // As "flash_attn"; empty if it is not known.
  std::string root;  // The folder that holds all of its sources.
  bool is_editable = false;
};

// The one that `opkiln install` names, else the one that an installer has unpacked or cloned around
// `source` or the working directory. Sources that stay in the user's own folders are in none.
std::optional<Package> find_package(const std::string& source, const client::Caller& caller);

// Whether that object is a build system's test, which it remembers by the compile's exit status.
bool is_probe(const std::string& path);

bool compiles_packages_source(const CommandLine& line, const client::Caller& caller);

// That of the source distribution that holds it, or else "cc".
std::string name_for_listings(const std::string& source);

}  // namespace opkiln::daemon
