#include "daemon/build/builder.hpp"

#include <thread>

#include "client/text.hpp"
#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Requests of one flight that agree in this would fail alike, so one's error can stand for all.
cache::Digest circumstances_of(const Session& session, const Need& need) {
  Key key("circumstances");
  key.add("need", need.circumstances);
  key.add("timeout", std::to_string(session.settings.compile_timeout.count()));
  key.add("packages", session.caller.package_dirs);
  for (const char* name : {"PATH", "CUDA_HOME", "CONDA_PREFIX", "LD_LIBRARY_PATH", "TMPDIR"}) {
    key.add(name, client::variable(session.caller.environment, name).value_or(""));
  }
  return key.digest();
}

void complete(Built& built, const Need& need, std::uint64_t compile_ms) {
  cache::Record& record = built.record;
  record.key = need.key.digest();
  record.key_parts = need.key.text();
  record.op = need.op;
  record.kind = need.kind;
  record.variant = need.variant;
  record.target = record.target.empty() ? need.target : record.target;
  record.artifact = cache::Digest::of(built.artifact);
  record.artifact_size = built.artifact.size();
  record.compile_ms = compile_ms;
  if (need.remake_key) {
    if (const auto changes = need.remake_key().differences(record.key_parts); !changes.empty()) {
      built.unrepeatable = changes.front() + " while it was compiled";
    }
  }
}

}  // namespace

Obtained Builder::obtain(const Session& session, const Need& need) {
  const bool may_compile = session.may_compile();
  if (auto hit =
          find(session, need, may_compile ? cache::Lookup::local : cache::Lookup::everywhere)) {
    return {std::move(*hit)};
  }
  if (!may_compile) {
    throw Miss(m_cache, session, need);
  }
  return fetch_or_compile_once(session, need);
}

std::optional<cache::Entry> Builder::find_before_building(const Session& session,
                                                          const Need& need) {
  auto hit = find(session, need, cache::Lookup::everywhere);
  if (!hit && !session.may_compile()) {
    throw Miss(m_cache, session, need);
  }
  return hit;
}

std::optional<cache::Entry> Builder::find(const Session& session, const Need& need,
                                          cache::Lookup lookup) {
  const auto rank = [&](const cache::Record& record) { return need.judge(record).rank; };
  return m_cache.find(session.access, need.key.digest(), rank, lookup);
}

// One key can stand for different builds, with other headers or another compiler. So whoever
// waited judges the result like any record, and takes a turn of its own if it does not serve.
Obtained Builder::fetch_or_compile_once(const Session& session, const Need& need) {
  // Whoever names another compiler must not wait for one that hangs.
  const cache::Digest identity = cache::Digest::of(
      client::join({need.key.text(), need.target, session.settings.nvrtc, session.settings.nvcc,
                    client::variable(session.caller.environment, "CXX").value_or("")},
                   "\n"));
  const cache::Digest circumstances = circumstances_of(session, need);
  while (true) {
    std::promise<Landing> promise;
    std::unique_lock lock(m_mutex);
    const auto [place, leads] =
        m_flights.try_emplace(identity, Flight{circumstances, promise.get_future().share()});
    const Flight flight = place->second;
    lock.unlock();
    if (leads) {
      Landing own = fetch_or_compile(session, need, identity);
      lock.lock();
      m_flights.erase(identity);
      lock.unlock();
      promise.set_value(std::move(own));
    } else {
      session.progress("waiting for another process's build of " + need.description());
    }
    const Landing& landing = flight.landing.get();
    if (landing.error && flight.circumstances == circumstances) {
      throw client::Error(client::ErrorKind::failure, *landing.error);
    }
    if (leads) {
      return landing.result;
    }
    if (auto hit = find(session, need, cache::Lookup::local)) {
      return {std::move(*hit)};
    }
    // The store is full or read-only.
    if (const Obtained& theirs = landing.result;
        theirs.compiled && theirs.unrepeatable.empty() && need.judge(*theirs.entry.record).rank) {
      return {theirs.entry};
    }
  }
}

Builder::Landing Builder::fetch_or_compile(const Session& session, const Need& need,
                                           const cache::Digest& identity) {
  try {
    // Another daemon on this store may be at it. One that has been stopped must not stop us.
    const auto patience = Clock::now() + session.settings.compile_timeout;
    auto exclusive = m_cache.try_lock_build(identity);
    if (!exclusive) {
      session.progress("waiting for another daemon's build of " + need.description());
    }
    while (!exclusive && Clock::now() < patience) {
      std::this_thread::sleep_for(10ms);
      exclusive = m_cache.try_lock_build(identity);
    }
    if (auto hit = find(session, need, cache::Lookup::everywhere)) {
      return {{std::move(*hit)}};
    }
    return {compile(session, need)};
  } catch (const std::exception& error) {
    return {.error = error.what()};
  }
}

Obtained Builder::compile(const Session& session, const Need& need) {
  session.progress("waiting for a free core to compile " + need.description());
  auto slot = m_slots.acquire(job_limit(session.caller), need.expected_memory);
  session.progress("compiling " + need.description());
  const auto start = Clock::now();
  Built built;
  try {
    built = need.build();
  } catch (const std::exception&) {
    m_cache.count_compile();
    m_log("could not build " + need.description());
    throw;
  }
  slot.reset();

  complete(built, need, (Clock::now() - start) / 1ms);
  cache::Record& record = built.record;
  m_log(fmt::format("built {} with {} in {} ms", need.description(), record.toolchain,
                    record.compile_ms));
  if (built.unrepeatable.empty()) {
    m_cache.add(session.access, record, built.artifact);
  } else {
    m_cache.count_compile();
    const std::string complaint =
        fmt::format("{} is not cached, because {}", need.description(), built.unrepeatable);
    if (session.purpose == Purpose::prewarm) {
      client::fail("{}", complaint);
    }
    session.access.warn(complaint);
  }
  return {.entry = {std::make_shared<cache::Record>(std::move(record)), std::move(built.artifact)},
          .compiled = true,
          .unrepeatable = built.unrepeatable};
}

}  // namespace opkiln::daemon
