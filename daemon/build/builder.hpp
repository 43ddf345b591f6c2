// Finds an artifact, or builds it once for everyone who asks meanwhile.
#pragma once

#include <future>

#include "daemon/build/admission.hpp"
#include "daemon/build/request.hpp"

namespace opkiln::daemon {

struct Obtained {
  cache::Entry entry;
  bool compiled = false;
  UncacheableReason uncacheable;
};

class Builder {
 public:
  Builder(const std::string& store, const Report& log) : m_cache(store, log), m_log(log) {}

  // Throws Miss where the session may not compile, and Error for a failed build. Failures are
  // never remembered: the cause may be a timeout, memory or a package that is then installed.
  Obtained obtain(const Session& session, const BuildRequest& request);

  std::optional<cache::Entry> find(const Session& session, const BuildRequest& request,
                                   cache::Lookup lookup);

  // The store's lock of that name, or null if another holds it for longer than `limit`.
  std::shared_ptr<void> await_lock(const Session& session, const BuildRequest& request,
                                   const cache::Digest& name, std::chrono::duration<double> limit);

  bool is_busy() const { return m_cache.uploader().is_busy(); }
  cache::Cache& cache() { return m_cache; }

 private:
  struct BuildOutcome {
    Obtained result;  // With no record if it failed or was abandoned.
    std::optional<std::string> error;
  };
  struct PendingBuild {
    explicit PendingBuild(const cache::Digest& leaders) : failure_key(leaders) {}

    cache::Digest failure_key;
    std::promise<BuildOutcome> promise;
    std::shared_future<BuildOutcome> outcome = promise.get_future();
    std::list<const Session*> waiters;
  };

  Obtained fetch_or_compile_once(const Session& session, const BuildRequest& request);
  void lead(Session session, const BuildRequest& request, const cache::Digest& identity,
            PendingBuild& pending);
  Obtained compile(const Session& session, const BuildRequest& request);

  cache::Cache m_cache;
  Report m_log;
  Admission m_admission;
  std::recursive_mutex m_mutex;  // A waiter may itself lead a build, and so take it again.
  std::map<cache::Digest, std::shared_ptr<PendingBuild>> m_pending;
};

}  // namespace opkiln::daemon
