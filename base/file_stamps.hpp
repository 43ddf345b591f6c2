// What stat says of files, and a memory of what was learnt from them for as long as it says so.
#pragma once

#include <cstdint>

#include "base/bounded_cache.hpp"
#include "base/text.hpp"

namespace opkiln::inline base {

// Any write changes it, even one that keeps size and mtime.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::int64_t size = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;

  auto operator<=>(const FileStamp&) const = default;
};

// Of a regular file. Follows links.
std::optional<FileStamp> file_stamp(const std::string& path);

// Changes when a name in the folder comes, goes or is replaced.
std::optional<FileStamp> folder_stamp(const std::string& path);

// Of files or folders, with an empty stamp for what is absent.
std::vector<FileStamp> stamps_of(const Words& paths);

// The clock that stamps files, which lags the precise one by up to a tick.
std::int64_t file_clock_ns();

// Waits for that clock to tick, so that no later write gets the stamp of an earlier one.
std::int64_t next_file_tick();

// Whether any change from `now` on is sure to give another stamp.
bool has_settled(const FileStamp& stamp, std::int64_t now);

// Whether the file's stamp can have changed since then only by a hard link elsewhere, as when uv
// installs its package into another environment. A file put in its place would show in its folder.
bool was_only_linked(const std::string& path, std::int64_t since);

// Such a process may have mapped the file, and most of its writes then leave the stamp as it was.
bool is_open_for_writing(const std::string& path);

template <class Value>
class FileMemo {
 public:
  // `learn` adds the files and folders that its answer depends on to the Words that it is given.
  // It runs unlocked, so a slow one delays nobody else. If it throws, nothing is remembered.
  template <class Learn>
  Value get(const std::string& question, const Learn& learn) {
    if (auto known = m_known.find(question); known && stamps_of(known->paths) == known->stamps) {
      return std::move(known->value);
    }
    const std::int64_t start = file_clock_ns();
    Words paths;
    Value value = learn(paths);
    const std::vector<FileStamp> stamps = stamps_of(paths);
    if (!paths.empty() &&
        std::ranges::all_of(stamps, [&](auto& stamp) { return has_settled(stamp, start); })) {
      m_known.put(question, {paths, stamps, value});
    }
    return value;
  }

  // For an answer that depends on just these.
  template <class Learn>
  Value of_files(const Words& files, const Learn& learn) {
    return get(join(files, "\n"), [&](Words& paths) { return paths = files, learn(); });
  }

 private:
  struct Known {
    Words paths;
    std::vector<FileStamp> stamps;
    Value value;
  };

  BoundedCache<std::string, Known> m_known{1024};
};

}  // namespace opkiln::inline base
