// The local store, the base store and the team store as one. Safe to use from many threads, and
// from many processes on one folder.
#pragma once

#include "cache/delivery.hpp"
#include "cache/local/store.hpp"
#include "cache/team/uploader.hpp"
#include "cache/team/withdrawals.hpp"

namespace opkiln::cache {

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

  // Damage, distrust and network faults are misses. Throws only for a wrong setting, or if the
  // destination's path cannot be written.
  std::optional<Entry> find(const Access& access, const Digest& key, const Rank& rank,
                            Lookup lookup, const Destination& destination = {});

  // Stores what this machine built, counts the compile and queues the upload. A store that cannot
  // be written gives a warning, not an error: the caller still has the bytes.
  void add(const Access& access, const Record& record, const std::string& artifact);

  // As add, for what took no compile.
  void keep(const Access& access, const Record& record, const std::string& artifact);

  // As add, in bounded memory, for an artifact that is a file, whose digest and size it fills in.
  // It counts no compile. Throws Error if the file cannot be read.
  void add_file(const Access& access, Record record, const std::string& path);

  // Counts a compile that left nothing to store.
  void count_compile() { m_local->count(Counter::compiles); }
  void count_jit(const std::string& jit, const JitCounters& more) { m_local->count_jit(jit, more); }

  // The trusted records of a key, in the team store too if asked, and the latest local ones of an
  // op. Neither counts a hit or fetches an artifact.
  std::vector<Record> records_of_key(const Access& access, const Digest& key, Lookup lookup);
  std::vector<Record> records_of_op(const Access& access, const std::string& op);
  // As records_of_key, with where each is. Local ones come first.
  std::vector<ListedRecord> list_key(const Access& access, const Digest& key, Lookup lookup);
  // The keys under which the team store has had wheels of that package.
  std::set<Digest> keys_of_team_wheels(const Access& access, const std::string& package);

  // What has lately kept the team store from answering, if anything.
  std::string team_failure(const Access& access);

  // Excludes other processes from building `identity`, until destroyed or the process dies.
  // Null if another process holds it.
  std::shared_ptr<void> try_lock_build(const Digest& identity);

  // Tries every queued upload now, and returns a message for each that failed.
  std::vector<std::string> finish_uploads(const Access& access);

  // Gives the uploads a bounded time, and says what is left of them, if anything. It gives none if
  // the team store of `access` has just failed.
  std::string await_uploads(const Access& access = {});

  // Writes counters and last-used times, which hits only note in memory, and trims the files.
  void flush();

  Deliverer& deliverer() { return m_deliverer; }
  const Uploader& uploader() const { return *m_uploader; }

 private:
  class Search;
  struct StoredRow : Row {
    std::shared_ptr<Store> store;
  };
  // Writes a record to the local store, and into that queue of uploads unless its name is empty.
  using Write = std::function<void(const std::string& queue)>;

  std::vector<std::shared_ptr<Store>> stores(const Access& access);
  std::vector<StoredRow> trusted_rows(const Access& access, Trust& trust,
                                      const std::function<std::vector<Row>(Store&)>& select);
  void insert(const Access& access, Record record, const std::function<Spool()>& compressed);
  void write_and_upload(const Access& access, const Record& record, const Write& write);
  bool warn_on_fault(const Access& access, const std::function<void()>& work);
  void log_once(const std::string& message);

  Report m_log;
  std::shared_ptr<Store> m_local;
  BoundedCache<std::string, std::shared_ptr<Store>> m_base_stores{8};
  Deliverer m_deliverer{m_local->database().directory()};
  Fetcher m_fetcher{*m_local, m_log};
  std::optional<Uploader> m_uploader{std::in_place, *m_local, m_log};

  std::mutex m_mutex;
  std::string m_last_logged;
  std::set<std::string> m_fetching;
  std::condition_variable m_fetch_ended;

  WithdrawalWatch m_withdrawals{[this](const Access& access) { return stores(access); }, m_fetcher,
                                m_log};
};

}  // namespace opkiln::cache
