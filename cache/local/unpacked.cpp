#include "cache/local/unpacked.hpp"

#include <sys/stat.h>

#include <filesystem>

#include "base/file.hpp"
#include "base/file_stamps.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_most_plain_files = 2048;

// A folder, such as that of a Triton kernel, counts as one file.
FileStamp age_and_size(const std::string& path) {
  struct stat status{};
  lstat(path.c_str(), &status);
  FileStamp whole{.size = status.st_size,
                  .modified_ns = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
  for (const std::string& inner : paths_in(path)) {
    whole.size += file_stamp(inner).value_or(FileStamp{}).size;
  }
  return whole;
}

}  // namespace

void trim_unpacked_files(const std::string& store, std::uint64_t most_bytes) {
  std::vector<std::pair<FileStamp, std::string>> files;
  std::error_code absent;
  for (const std::string& path : paths_in(unpacked_dir(store)) + paths_in(precompiled_dir(store))) {
    files.emplace_back(age_and_size(path), path);
  }
  std::ranges::sort(files, std::greater(), [](auto& file) { return file.first.modified_ns; });
  std::uint64_t bytes = 0;
  // Counted apart, so that the kernels of one tuning cannot push out every library.
  std::size_t plain_files = 0;
  std::size_t folders = 0;
  for (const auto& [stamp, path] : files) {
    bytes += stamp.size;
    std::size_t& count = std::filesystem::is_directory(path, absent) ? folders : plain_files;
    if (++count > k_most_plain_files || bytes > most_bytes) {
      std::filesystem::remove_all(path, absent);
    }
  }
}

}  // namespace opkiln::cache
