// The local store, the base store and the team store as one. Safe to use from many threads, and
// from many processes on one folder.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cache/access.hpp"
#include "cache/rank.hpp"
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

struct ListedRecord {
  Record record;
  bool is_local = false;
  bool is_in_team = false;
};

enum class Lookup {
  local,       // The local and base stores. Counts a hit.
  everywhere,  // Those, then the team store, whose hit is kept locally. Counts a hit.
  insistent,   // Likewise, for one who cannot compile: a team store that fails is tried for longer.
};

class Cache {
 public:
  // Sets a damaged database aside. `log` takes lines for the daemon's log.
  Cache(const std::string& directory, Report log);
  ~Cache();

  // Damage, distrust and network faults are misses. Throws only for a wrong setting.
  std::optional<Entry> find(const Access& access, const Digest& key, const Rank& rank,
                            Lookup lookup, Form form = Form::bytes);

  // As find, with the artifact in a new file at `path`. Throws Error if that cannot be written.
  bool fetch_into(const Access& access, const Digest& key, const Rank& rank, Lookup lookup,
                  const std::string& path);

  // Moves the entry's artifact into a file, if the store can hold it.
  void unpack(const Access& access, Entry& entry);

  // Tells that a caller adds a folder to the store's unpacked files, which are then due for a trim.
  void expect_plain_files(const Access& access);

  // Stores what this machine built, counts the compile and queues the upload. A store that cannot
  // be written gives a warning, not an error: the caller still has the bytes.
  void add(const Access& access, const Record& record, const std::string& artifact);

  // As add, in bounded memory, for an artifact that is a file, whose digest and size it fills in.
  // It counts no compile. Throws Error if the file cannot be read.
  void add_file(const Access& access, Record record, const std::string& path);

  // Counts a compile that left nothing to store.
  void count_compile();

  // The trusted records of a key, in the team store too if asked, and the latest local ones of an
  // op. Neither counts a hit or fetches an artifact.
  std::vector<Record> records_of_key(const Access& access, const Digest& key, Lookup lookup);
  std::vector<Record> records_of_op(const Access& access, const std::string& op);
  // As records_of_key, with where each is. Local ones come first.
  std::vector<ListedRecord> list_key(const Access& access, const Digest& key, Lookup lookup);
  // The keys under which the team store has had wheels of that package.
  std::set<Digest> keys_of_team_wheels(const Access& access, const std::string& package);

  // What has lately kept the team store from answering, if anything.
  std::string team_trouble(const Access& access);

  // Excludes other processes from building `identity`, until destroyed or the process dies.
  // Null if another process holds it.
  std::shared_ptr<void> try_lock_build(const Digest& identity);

  // Tries every queued upload now, and returns a message for each that failed.
  std::vector<std::string> finish_uploads(const Access& access);
  bool is_uploading() const;
  std::int64_t uploads_queued() const;  // Ever, by this object.
  // The ids of the records that were published for a prewarm.
  std::set<Digest> published() const;

  // Gives the uploads a bounded time, and says what is left of them, if anything. It gives none if
  // the team store of `access` has just failed.
  std::string await_uploads(const Access& access = {});

  // Writes counters and last-used times, which hits only note in memory, and trims the files.
  void flush();

 private:
  struct State;
  std::unique_ptr<State> m_state;
};

}  // namespace opkiln::cache
