#include "cache/local/artifact_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "cache/local/folder.hpp"

namespace opkiln::cache {

constexpr std::chrono::nanoseconds k_abandoned_after = std::chrono::minutes(10);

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
  File(path_of(artifact), O_RDONLY).pour_into(sink);
}

void ArtifactFiles::remove(const Digest& artifact) const { unlink(path_of(artifact).c_str()); }

std::map<Digest, std::uint64_t> ArtifactFiles::sizes() const {
  std::map<Digest, std::uint64_t> found;
  for (const std::string& path : paths_in(m_folder)) {
    if (const auto artifact = Digest::from_hex(name_of(path))) {
      found[*artifact] = file_stamp(path).value_or(FileStamp{}).size;
    }
  }
  return found;
}

void ArtifactFiles::remove_abandoned() const {
  for (const std::string& path : paths_in(m_folder)) {
    const auto draft = path.ends_with(".tmp") ? file_stamp(path) : std::nullopt;
    if (draft && file_clock_ns() - draft->modified_ns > k_abandoned_after.count()) {
      unlink(path.c_str());
    }
  }
}

}  // namespace opkiln::cache
