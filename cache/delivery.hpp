// Gives a caller an artifact: as bytes, as one of the store's unpacked files, or in a new file.
#pragma once

#include <atomic>
#include <mutex>

#include "base/file.hpp"
#include "cache/access.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

struct Entry {
  std::shared_ptr<const Record> record;
  std::string artifact;  // Uncompressed, and checked against its digest.
  std::string file;      // Where it is unpacked, if that was asked for. `artifact` is then empty.
  bool is_foreign = false;  // Another machine built it.
  bool is_fetched = false;  // From the team store, just now.
};

// A store that is full or read-only gives bytes in place of a file. `none` only checks it, and
// `unread` not even that.
enum class Form { bytes, file, file_if_large, none, unread };

struct Destination {
  Form form = Form::bytes;
  std::string path;  // If set, the artifact goes into a new file there instead.
};

// Hands each piece of an artifact to a sink, and says whether they were sound.
using ReadArtifact = std::function<bool(const Sink&)>;

class Deliverer {
 public:
  explicit Deliverer(std::string store) : m_store(std::move(store)) {}

  // Gives the entry its artifact, unless that is unsound. Throws Error if the destination's path
  // cannot be written.
  bool deliver(const Access& access, Entry& entry, const Destination& destination,
               const ReadArtifact& read);
  // Likewise for one that is stored on this machine, and so need not always be read.
  bool deliver_stored(const Access& access, Entry& entry, const Destination& destination,
                      const ReadArtifact& read);

  // Moves the entry's artifact into a file, if the store can hold it.
  void move_to_file(const Access& access, Entry& entry);

  // Tells that the store's unpacked files grow, and are due for a trim.
  void expect_new_files(const Access& access) { m_trim_due_to = access.max_size / 2; }
  void trim_if_due();

 private:
  std::string unpacked_path(const Record& record) const;
  bool is_unpacked(const Record& record) const;
  bool try_to_unpack(const Access& access, Entry& entry, const ReadArtifact& read);

  std::string m_store;
  std::array<std::mutex, 64> m_unpacking;        // By digest, so that many ranks read it once.
  std::atomic<std::uint64_t> m_trim_due_to = 0;  // In bytes, or 0 if there are no new files.
};

}  // namespace opkiln::cache
