#include "daemon/file_digests.hpp"

#include <sys/stat.h>

#include <ctime>
#include <mutex>
#include <system_error>
#include <unordered_map>

namespace opkiln::daemon {
namespace {

// A second write within one tick of a file system's clock leaves the stamp as it was, so younger
// files are read each time. Ticks are up to 2 s where the stamp has no fraction.
constexpr std::int64_t k_second_ns = 1'000'000'000;
constexpr std::int64_t k_fine_tick_ns = k_second_ns / 10;
constexpr std::int64_t k_coarse_tick_ns = 2 * k_second_ns;
constexpr size_t k_most_remembered_files = 50'000;

struct RememberedDigest {
  FileStamp stamp;
  cache::Digest digest;
};

std::mutex g_digests_mutex;
// By inode, so that a tree that is reached by another path is not read again.
std::unordered_map<std::uint64_t, RememberedDigest> g_digests;

std::int64_t nanoseconds(timespec time) { return time.tv_sec * k_second_ns + time.tv_nsec; }

std::optional<FileStamp> stamp_of(const std::string& path, std::optional<mode_t> kind) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0 || (kind && (info.st_mode & S_IFMT) != kind)) {
    return std::nullopt;
  }
  return FileStamp{info.st_dev, info.st_ino, info.st_size, nanoseconds(info.st_mtim),
                   nanoseconds(info.st_ctim)};
}

}  // namespace

std::optional<FileStamp> file_stamp(const std::string& path) { return stamp_of(path, S_IFREG); }

std::optional<FileStamp> folder_stamp(const std::string& path) { return stamp_of(path, S_IFDIR); }

bool has_settled(const FileStamp& stamp, std::int64_t now) {
  return now - stamp.changed_ns >
         (stamp.changed_ns % k_second_ns == 0 ? k_coarse_tick_ns : k_fine_tick_ns);
}

std::optional<Stamps> settled_stamps(const std::vector<std::string>& paths) {
  const std::int64_t now = file_clock_ns();
  Stamps stamps;
  for (const std::string& path : paths) {
    if (!has_settled(stamps.emplace_back(stamp_of(path, {}).value_or(FileStamp{})), now)) {
      return std::nullopt;
    }
  }
  return stamps;
}

std::int64_t file_clock_ns() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return nanoseconds(now);
}

std::optional<cache::Digest> file_digest(const std::string& path) {
  const auto stamp = file_stamp(path);
  if (!stamp) {
    return std::nullopt;
  }
  const std::uint64_t slot = stamp->inode ^ (stamp->device << 40);
  {
    const std::lock_guard lock(g_digests_mutex);
    const auto known = g_digests.find(slot);
    if (known != g_digests.end() && known->second.stamp == *stamp) {
      return known->second.digest;
    }
  }
  const std::int64_t now = file_clock_ns();
  cache::Digest digest;
  try {
    digest = cache::Digest::of_file(path);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
  if (has_settled(*stamp, now) && file_stamp(path) == stamp) {
    const std::lock_guard lock(g_digests_mutex);
    if (g_digests.size() >= k_most_remembered_files) {
      g_digests.clear();
    }
    g_digests[slot] = {*stamp, digest};
  }
  return digest;
}

}  // namespace opkiln::daemon
