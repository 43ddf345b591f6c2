// Moves a store's records and artifacts through a file, for machines with no network.
#pragma once

#include <cstdint>
#include <string>

#include "cache/access.hpp"

namespace opkiln::cache {

class Store;

// Both return the number of records, and throw with the file or the store as it was.
// What this machine built is signed with its key; what it fetched keeps its signature.
std::uint64_t export_bundle(Store& store, const Access& access, const std::string& path);
std::uint64_t import_bundle(Store& store, const Access& access, const std::string& path);

}  // namespace opkiln::cache
