// The TOML lists that `prewarm --file` reads and OPKILN_RECORD writes. Their keys are in
// docs/contributing/formats.md.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "client/protocol/requests.hpp"
#include "daemon/prewarm/targets.hpp"

namespace opkiln::daemon {

struct ListedOp {
  client::OpSpec spec;
  std::string directory;  // Where its relative paths start.
  Words kernels;          // Instantiations beside those that op.toml lists.
};

// Deferred files of a package that is installed with --lazy.
struct ListedPackage {
  std::string name;
  Words files;  // Within its source tree.
};

// What a JIT has compiled. Only the job can build it, so it can only be fetched.
struct ListedJitRecord {
  std::string name;
  std::string key;
  std::string id;
};

struct ListEntry {
  std::variant<ListedOp, client::ExtensionSpec, ListedPackage, ListedJitRecord> what;
  Targets targets;
};

// `path` is absolute. Throws Error, naming the line.
std::vector<ListEntry> read_list(const std::string& path);

// Throws Error unless `text`, up to its first entry, is the start of a list.
void require_list(std::string_view text, const std::string& path);

// What a list starts with.
std::string_view list_heading();

// Ends with an empty line, so that no entry's text is a part of another's.
std::string format_entry(const ListEntry& entry);

}  // namespace opkiln::daemon
