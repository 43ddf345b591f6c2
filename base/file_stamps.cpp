#include "base/file_stamps.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <ctime>
#include <thread>

#include "base/descriptor.hpp"
#include "base/file_systems.hpp"

namespace opkiln::inline base {
namespace {

// A second write within one tick of a file system's clock leaves the stamp as it was, so younger
// files are read each time. Ticks are up to 2 s where the stamp has no fraction.
constexpr std::int64_t k_second_ns = 1'000'000'000;
constexpr std::int64_t k_fine_tick_ns = k_second_ns / 10;
constexpr std::int64_t k_coarse_tick_ns = 2 * k_second_ns;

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

std::vector<FileStamp> stamps_of(const Words& paths) {
  return transformed(paths, [](auto& path) { return stamp_of(path, {}).value_or(FileStamp{}); });
}

std::int64_t file_clock_ns() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return nanoseconds(now);
}

std::int64_t next_file_tick() {
  // Newer kernels stamp some files with the precise time, which may be several ticks ahead.
  timespec start{};
  clock_gettime(CLOCK_REALTIME, &start);
  while (file_clock_ns() <= nanoseconds(start)) {
    std::this_thread::sleep_for(std::chrono::microseconds(250));
  }
  return file_clock_ns();
}

bool was_only_linked(const std::string& path, std::int64_t since) {
  struct stat info{};
  return stat(path.c_str(), &info) == 0 && info.st_nlink > 1 && nanoseconds(info.st_mtim) < since &&
         folder_stamp(parent_of(path)).value_or(FileStamp{.changed_ns = since}).changed_ns < since;
}

// The kernel refuses a read lease on such a file. NFS refuses it on others too. Should a writer
// come while we hold it, we get a signal that does nothing.
bool is_open_for_writing(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  fcntl(file.get(), F_SETSIG, SIGURG);
  const bool is_refused = fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0 && errno == EAGAIN;
  fcntl(file.get(), F_SETLEASE, F_UNLCK);
  return is_refused && is_on_local_disk(path);
}

}  // namespace opkiln::inline base
