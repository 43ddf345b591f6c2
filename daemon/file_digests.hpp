// Digests of files, remembered for as long as stat proves that a file has not changed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cache/digest.hpp"

namespace opkiln::daemon {

// What stat says of a regular file. Any write changes it, even one that keeps size and mtime.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::int64_t size = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;

  bool operator==(const FileStamp&) const = default;
};

std::optional<FileStamp> file_stamp(const std::string& path);

// Changes when a name in the folder comes, goes or is replaced.
std::optional<FileStamp> folder_stamp(const std::string& path);

// Whether any change from `now` on is sure to give another stamp.
bool has_settled(const FileStamp& stamp, std::int64_t now);

// Of files or folders, with an empty stamp for what is absent. Nothing unless all have settled.
using Stamps = std::vector<FileStamp>;
std::optional<Stamps> settled_stamps(const std::vector<std::string>& paths);

// The clock that stamps files, which lags the precise one by up to a tick.
std::int64_t file_clock_ns();

// Nothing if `path` is not a readable regular file. Follows links. Thread-safe.
std::optional<cache::Digest> file_digest(const std::string& path);

}  // namespace opkiln::daemon
