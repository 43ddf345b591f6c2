// Finds an artifact, or builds it once for everyone who asks meanwhile.
#pragma once

#include <atomic>
#include <future>

#include "daemon/build/admission.hpp"
#include "daemon/build/need.hpp"

namespace opkiln::daemon {

struct Obtained {
  cache::Entry entry;
  bool compiled = false;
  Doubt doubt;
};

class Builder {
 public:
  Builder(const std::string& store, const Report& log) : m_cache(store, log), m_log(log) {}

  // Throws Miss where the session may not compile, and Error for a failed build. Failures are
  // never remembered: the cause may be a timeout, memory or a package that is then installed.
  Obtained obtain(const Session& session, const Need& need);

  std::optional<cache::Entry> find(const Session& session, const Need& need, cache::Lookup lookup);

  // Obtains it in the background, with cores and memory that no load wants. `need` must own all
  // that it refers to.
  void obtain_ahead(Session session, Need need);

  // The store's lock of that name, or null if another holds it for longer than `limit`.
  std::shared_ptr<void> await_lock(const Session& session, const Need& need,
                                   const cache::Digest& name, std::chrono::duration<double> limit);

  bool is_busy() const { return m_working_ahead > 0 || m_cache.is_uploading(); }
  cache::Cache& cache() { return m_cache; }

 private:
  struct Landing {
    Obtained result;  // With no record if it failed or was abandoned.
    std::optional<std::string> error;
  };
  struct Flight {
    explicit Flight(const cache::Digest& leaders) : circumstances(leaders) {}

    cache::Digest circumstances;
    std::promise<Landing> promise;
    std::shared_future<Landing> landing = promise.get_future();
    std::list<const Session*> waiters;
  };

  Obtained fetch_or_compile_once(const Session& session, const Need& need);
  void lead(Session session, const Need& need, const cache::Digest& identity, Flight& flight);
  Obtained fetch_or_compile(const Session& session, const Need& need,
                            const cache::Digest& identity);
  Obtained compile(const Session& session, const Need& need);

  cache::Cache m_cache;
  Report m_log;
  Admission m_admission;
  std::atomic<int> m_working_ahead = 0;
  std::mutex m_mutex;
  std::map<cache::Digest, std::shared_ptr<Flight>> m_flights;
};

}  // namespace opkiln::daemon
