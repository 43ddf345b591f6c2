// The store's folders of unpacked files, which callers and compilers map, and of Triton's own
// folders. Any may be deleted.
#pragma once

#include <cstdint>
#include <string>

namespace opkiln::cache {

inline std::string unpacked_dir(const std::string& store) { return store + "/files"; }
inline std::string precompiled_dir(const std::string& store) { return store + "/pch"; }

// Removes the oldest entries of both folders. Whoever has mapped one keeps it.
void trim_unpacked_files(const std::string& store, std::uint64_t most_bytes);

}  // namespace opkiln::cache
