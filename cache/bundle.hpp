// Moves a store's records and artifacts through a file, for machines with no network.
#pragma once

#include <cstdint>
#include <string>

#include "cache/access.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

class Store;

struct ExportReport {
  std::map<std::string, std::uint64_t> records;  // How many went in, by op.
  Words left_out;                                // Each with the reason.

  std::uint64_t count() const;
};

// Whether a record is among those that were asked for by name.
using IsNamed = std::function<bool(const Record&)>;

// Both throw with the file or the store as it was.
// What this machine built is signed with its key; what it fetched keeps its signature. Without
// `is_named` all that may be shared goes in. A withheld wheel goes in only if it is named.
ExportReport export_bundle(Store& store, const Access& access, const std::string& path,
                           const IsNamed& is_named = {});
// Returns the number of records.
std::uint64_t import_bundle(Store& store, const Access& access, const std::string& path);

}  // namespace opkiln::cache
