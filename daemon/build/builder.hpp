// Finds an artifact, or builds it once for everyone who asks meanwhile.
#pragma once

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <string>

#include "cache/cache.hpp"
#include "daemon/build/need.hpp"
#include "daemon/build/session.hpp"
#include "daemon/build/slots.hpp"

namespace opkiln::daemon {

struct Obtained {
  cache::Entry entry;
  bool compiled = false;
  std::string unrepeatable;  // As in Built.
};

class Builder {
 public:
  using Log = std::function<void(const std::string&)>;

  Builder(const std::string& store, const Log& log) : m_cache(store, log), m_log(log) {}

  // Throws Miss where the session may not compile, and Error for a failed build. Failures are
  // never remembered: the cause may be a timeout, memory or a package that is then installed.
  Obtained obtain(const Session& session, const Need& need);

  // For a caller that must obtain other things before `need` can be built. Nothing means that it
  // is to be built; where that is not allowed, this throws Miss.
  std::optional<cache::Entry> find_before_building(const Session& session, const Need& need);

  cache::Cache& cache() { return m_cache; }

 private:
  struct Landing {
    Obtained result;
    std::optional<std::string> error;
  };
  struct Flight {
    cache::Digest circumstances;
    std::shared_future<Landing> landing;
  };

  std::optional<cache::Entry> find(const Session& session, const Need& need, cache::Lookup lookup);
  Obtained fetch_or_compile_once(const Session& session, const Need& need);
  Landing fetch_or_compile(const Session& session, const Need& need, const cache::Digest& identity);
  Obtained compile(const Session& session, const Need& need);

  cache::Cache m_cache;
  Log m_log;
  Slots m_slots;
  std::mutex m_mutex;
  std::map<cache::Digest, Flight> m_flights;
};

}  // namespace opkiln::daemon
