#include "cache/local/unpacked.hpp"

#include <sys/stat.h>

#include <filesystem>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "base/file_systems.hpp"
#include "cache/local/folder.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_most_plain_files = 2048;

// Debuggers and profilers show the name.
std::string unpacked_path(const std::string& store, const Record& record) {
  return fmt::format("{}/{}.{}.{}", unpacked_dir(store), name_of(record.op).substr(0, 100),
                     record.artifact.hex(), record.kind == "command" ? "o" : "so");
}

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

std::string find_unpacked(const std::string& store, const Record& record) try {
  require_private(store);
  const std::string path = unpacked_path(store, record);
  return file_digest(path) == record.artifact ? path : "";
} catch (const Error&) {
  return "";
}

UnpackedFile::UnpackedFile(const std::string& store, const Record& record)
    : m_path(unpacked_path(store, record)) {
  try {
    make_private_folder(store);
    if (has_room(store, record.artifact_size)) {
      make_private_folder(unpacked_dir(store));
      m_file.emplace(m_path, 0500);
    }
  } catch (const std::runtime_error&) {
    // The caller gets bytes.
  }
}

void UnpackedFile::add(std::string_view piece) try {
  if (m_file) {
    m_file->write(piece);
  }
} catch (const std::system_error&) {
  m_file.reset();
}

std::string UnpackedFile::finish() try {
  if (m_file) {
    m_file->replace(false);
  }
  return m_file ? m_path : "";
} catch (const std::system_error&) {
  return "";
}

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
