// Large compressed artifacts, which lie in files beside the database. SQLite would write each
// twice, keep other writers waiting meanwhile, and refuse one of over 1 GB.
#pragma once

#include <map>

#include "base/spool.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

class ArtifactFiles {
 public:
  explicit ArtifactFiles(const std::string& store) : m_folder(store + "/artifacts") {}

  // Older releases, which may share the store, know no such files and skip records of version 3.
  static bool suit(const Record& record, std::uint64_t compressed_size) {
    return record.version > 2 && compressed_size > (1 << 20);
  }

  // The file appears when the result is told to replace it.
  std::unique_ptr<PendingFile> write(const Digest& artifact, const Spool& compressed) const;
  // Throws BadData if there is no such file.
  void read(const Digest& artifact, const Sink& sink) const;
  void remove(const Digest& artifact) const;

  std::map<Digest, std::uint64_t> sizes() const;
  // Those that writers left unfinished when they were killed.
  void remove_abandoned() const;

 private:
  std::string path_of(const Digest& artifact) const { return m_folder + "/" + artifact.hex(); }

  std::string m_folder;
};

}  // namespace opkiln::cache
