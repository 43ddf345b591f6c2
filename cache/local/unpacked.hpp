// The store's folders of plain files, which callers and compilers map. Any may be deleted.
#pragma once

#include <cstdint>
#include <string>

#include "cache/record.hpp"

namespace opkiln::cache {

inline std::string unpacked_dir(const std::string& store) { return store + "/files"; }
inline std::string precompiled_dir(const std::string& store) { return store + "/pch"; }

// The path of a record's artifact if it is there and matches its digest; else empty.
std::string find_unpacked(const std::string& store, const Record& record);

// Empty if the store cannot hold it.
std::string unpack_artifact(const std::string& store, const Record& record,
                            std::string_view artifact);

// Removes the oldest files of both folders. Whoever has mapped one keeps it.
void trim_plain_files(const std::string& store, std::uint64_t most_bytes);

}  // namespace opkiln::cache
