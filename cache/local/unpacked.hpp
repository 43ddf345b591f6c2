// The store's folders of unpacked files, which callers and compilers map, and of Triton's own
// folders. Any may be deleted.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/file.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

inline std::string unpacked_dir(const std::string& store) { return store + "/files"; }
inline std::string precompiled_dir(const std::string& store) { return store + "/pch"; }

// The path of a record's artifact if it is there and matches its digest; else empty.
std::string find_unpacked(const std::string& store, const Record& record);

// Writes a record's artifact as it arrives. Nothing here throws.
class UnpackedFile {
 public:
  UnpackedFile(const std::string& store, const Record& record);

  bool is_writable() const { return m_file.has_value(); }
  void add(std::string_view piece);
  // Its path, which is empty if the store could not hold it.
  std::string finish();

 private:
  std::string m_path;
  std::optional<PendingFile> m_file;
};

// Removes the oldest entries of both folders. Whoever has mapped one keeps it.
void trim_unpacked_files(const std::string& store, std::uint64_t most_bytes);

}  // namespace opkiln::cache
