#include "cache/local/artifact_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "cache/local/folder.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_artifact_piece_size = 1 << 20;
constexpr std::chrono::nanoseconds k_abandoned_after = std::chrono::minutes(10);

std::map<std::string, FileStamp> files_in(const std::string& folder) {
  std::map<std::string, FileStamp> files;
  std::error_code absent;
  for (std::filesystem::directory_iterator entry(folder, absent), end; entry != end;
       entry.increment(absent)) {
    files[entry->path()] = file_stamp(entry->path()).value_or(FileStamp{});
  }
  return files;
}

}  // namespace

std::unique_ptr<PendingFile> ArtifactFiles::write(const Digest& artifact,
                                                  const Spool& compressed) const {
  make_private_folder(parent_of(m_folder));
  make_private_folder(m_folder);
  auto file = std::make_unique<PendingFile>(path_of(artifact), 0600);
  compressed.pour_into([&](std::string_view piece) { file->write(piece); });
  return file;
}

void ArtifactFiles::read(const Digest& artifact, const Sink& sink) const {
  if (!is_present(path_of(artifact))) {
    fail<BadData>("its artifact is missing");
  }
  File file(path_of(artifact), O_RDONLY);
  for (std::string piece; !(piece = file.read(k_artifact_piece_size)).empty();) {
    sink(piece);
  }
}

void ArtifactFiles::remove(const Digest& artifact) const { unlink(path_of(artifact).c_str()); }

std::map<Digest, std::uint64_t> ArtifactFiles::sizes() const {
  std::map<Digest, std::uint64_t> found;
  for (const auto& [path, stamp] : files_in(m_folder)) {
    if (const auto artifact = Digest::from_hex(name_of(path))) {
      found[*artifact] = stamp.size;
    }
  }
  return found;
}

void ArtifactFiles::remove_abandoned() const {
  for (const auto& [path, stamp] : files_in(m_folder)) {
    if (path.ends_with(".tmp") && file_clock_ns() - stamp.modified_ns > k_abandoned_after.count()) {
      unlink(path.c_str());
    }
  }
}

}  // namespace opkiln::cache
