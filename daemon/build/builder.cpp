#include "daemon/build/builder.hpp"

#include <sys/resource.h>

#include <thread>

#include "daemon/build/miss.hpp"
#include "daemon/build/slurm.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// What a build takes here while its compiler runs on another machine.
constexpr std::uint64_t k_travelling_bytes = 48 << 20;

// Requests of one flight that agree in this would fail alike, so one's error can stand for all.
cache::Digest circumstances_of(const Session& session, const Need& need) {
  RequestKey key("circumstances");
  key.add("need", need.circumstances);
  key.add("timeout", std::to_string(session.settings.compile_timeout.count()));
  key.add("packages", session.caller.package_dirs);
  for (const char* name : {"PATH", "CUDA_HOME", "CONDA_PREFIX", "LD_LIBRARY_PATH", "TMPDIR"}) {
    key.add(name, variable(session.caller.environment, name).value_or(""));
  }
  return key.digest();
}

// Whoever names another compiler, or has mended a header, must not wait for the earlier build.
cache::Digest identity_of(const Session& session, const Need& need) {
  return cache::Digest::of(
      join({need.key.text(), need.target, session.settings.nvrtc, session.settings.nvcc,
            variable(session.caller.environment, "CXX").value_or(""), need.present_inputs()},
           "\n"));
}

cache::Form form_for(const Session& session, const Need& need) {
  return need.is_at_hand                     ? cache::Form::unread
         : !need.is_loaded                   ? cache::Form::bytes
         : session.purpose != Purpose::serve ? cache::Form::none
         : session.reply.in_memory           ? cache::Form::bytes
                                             : cache::Form::file;
}

// Returns the session's, unless it needs `copy`.
const cache::Access& access_for(const Session& session, const Need& need, cache::Access& copy) {
  if (!need.is_withheld) {
    return session.access;
  }
  copy = session.access;
  copy.withholds = true;
  return copy;
}

}  // namespace

Obtained Builder::obtain(const Session& session, const Need& need) {
  const bool may_compile = session.may_compile();
  if (auto hit =
          find(session, need, may_compile ? cache::Lookup::local : session.widest_lookup())) {
    return {std::move(*hit)};
  }
  if (!may_compile) {
    throw Miss(m_cache, session, need);
  }
  return fetch_or_compile_once(session, need);
}

std::optional<cache::Entry> Builder::find(const Session& session, const Need& need,
                                          cache::Lookup lookup) {
  const auto rank = [&](const cache::Record& record) {
    const Verdict verdict = need.verdict_on(session, record);
    if (!verdict.rank) {
      session.trace("{}: a build by {} does not serve: {}", need.description(), record.toolchain,
                    verdict.objection);
    }
    return verdict.rank;
  };
  const cache::Digest key = need.key.digest();
  cache::Access copy;
  auto hit =
      m_cache.find(access_for(session, need, copy), key, rank, lookup, form_for(session, need));
  session.trace("{}: {} for key {:.12}{}", need.description(), hit ? "hit" : "miss", key.hex(),
                lookup == cache::Lookup::local || session.settings.remote.empty()
                    ? ""
                    : ", with the team store");
  if (hit && !hit->record->messages.empty() &&
      (session.settings.verbose || session.reply.with_warnings)) {
    session.access.warn(hit->record->messages);
  }
  return hit;
}

void Builder::obtain_ahead(Session session, Need need) {
  session.purpose = Purpose::ahead;
  session.is_abandoned = [this] { return m_admission.is_short_of_memory(); };
  session.progress = session.access.warn = [](const std::string&) {};
  std::thread([this, ahead = std::move(session), wanted = std::move(need),
               counted = std::shared_ptr<void>((++m_working_ahead, this),
                                               [this](void*) { --m_working_ahead; })] {
    setpriority(PRIO_PROCESS, 0, PRIO_MAX);  // On Linux, of this thread and its children alone.
    try {
      obtain(ahead, wanted);
    } catch (const std::exception&) {
      // The log has it, and no load depends on it.
    }
  }).detach();
}

// One key can stand for different builds, with other headers or another compiler. So whoever
// waited judges the result like any record, and takes a turn of its own if it does not serve.
Obtained Builder::fetch_or_compile_once(const Session& session, const Need& need) {
  const cache::Digest circumstances = circumstances_of(session, need);
  while (true) {
    session.checkpoint();
    const cache::Digest identity = identity_of(session, need);
    std::unique_lock lock(m_mutex);
    const auto [known, leads] =
        m_flights.try_emplace(identity, std::make_shared<Flight>(circumstances));
    const std::shared_ptr<Flight> flight = known->second;
    const auto waiter = flight->waiters.insert(flight->waiters.end(), &session);
    lock.unlock();
    if (leads) {
      lead(session, need, identity, *flight);
    } else {
      session.progress("waiting for another process's build of " + need.description());
    }
    while (flight->landing.wait_for(100ms) != std::future_status::ready &&
           !session.is_abandoned()) {
    }
    lock.lock();
    flight->waiters.erase(waiter);
    lock.unlock();
    if (flight->landing.wait_for(0s) != std::future_status::ready) {
      throw Abandoned();
    }

    const auto& [result, error] = flight->landing.get();
    const bool is_alike = flight->circumstances == circumstances;
    if (error && is_alike) {
      throw Error(*error);
    }
    if (leads && result.entry.record) {
      return result;
    }
    if (auto hit = find(session, need, cache::Lookup::local)) {
      return {std::move(*hit)};
    }
    // It could not be stored. What no key covers is the same only in the same folders.
    if (result.compiled && !result.doubt.is_spoiled && (is_alike || result.doubt.reason.empty()) &&
        (result.entry.file.empty() || form_for(session, need) == cache::Form::file) &&
        need.judge(*result.entry.record).rank) {
      return {result.entry, false, result.doubt};
    }
  }
}

void Builder::lead(Session session, const Need& need, const cache::Digest& identity,
                   Flight& flight) {
  session.is_abandoned = [&] {
    const std::lock_guard lock(m_mutex);
    return std::ranges::all_of(flight.waiters, [](auto* waiter) { return waiter->is_abandoned(); });
  };
  Landing landing;
  try {
    landing.result = fetch_or_compile(session, need, identity);
  } catch (const Abandoned&) {
    m_log("nobody waits for " + need.description() + " any more");
  } catch (const std::exception& error) {
    landing.error = error.what();
  }
  const std::lock_guard lock(m_mutex);
  m_flights.erase(identity);
  flight.promise.set_value(std::move(landing));
}

std::shared_ptr<void> Builder::await_lock(const Session& session, const Need& need,
                                          const cache::Digest& name,
                                          std::chrono::duration<double> limit) {
  const auto patience = Clock::now() + limit;
  auto exclusive = m_cache.try_lock_build(name);
  if (!exclusive) {
    session.progress("waiting for another process's build of " + need.description());
  }
  while (!exclusive && Clock::now() < patience) {
    std::this_thread::sleep_for(10ms);
    session.checkpoint();
    exclusive = m_cache.try_lock_build(name);
  }
  return exclusive;
}

Obtained Builder::fetch_or_compile(const Session& session, const Need& need,
                                   const cache::Digest& identity) {
  // Another daemon on this store may be at it. One that has been stopped must not stop us.
  const auto exclusive = await_lock(session, need, identity, session.settings.compile_timeout);
  if (auto hit = find(session, need, cache::Lookup::everywhere)) {
    return {std::move(*hit)};
  }
  return compile(session, need);
}

Obtained Builder::compile(const Session& session, const Need& need) {
  Clock::time_point start;
  Built built;
  const auto build = [&](const Demand& demand, const std::optional<StepSize>& step) {
    const auto when_admitted = [&](const Admission::MustYield& must_yield) {
      Session admitted = session;
      admitted.is_abandoned = [&] { return session.is_abandoned() || must_yield(); };
      admitted.step = step;
      session.progress("compiling " + need.description() + (step ? " on Slurm" : ""));
      start = Clock::now();
      built = need.build(admitted);
    };
    m_admission.run(demand, [&] { session.checkpoint(); }, when_admitted);
  };
  const auto build_on_slurm = [&] {
    try {
      build({.bytes = k_travelling_bytes, .takes_core = false},
            StepSize{need.expected_memory, need.cores});
      return true;
    } catch (const StaysHere& reason) {
      session.trace("{} is compiled here: {}", need.description(), reason.what());
      return false;
    }
  };
  try {
    if (!need.may_travel || session.settings.executor != "slurm" || !build_on_slurm()) {
      session.progress("waiting for a free core to compile " + need.description());
      build({session.job_limit(), need.expected_memory, need.memory_family,
             session.purpose != Purpose::ahead},
            std::nullopt);
    }
  } catch (const Error&) {
    m_cache.count_compile();
    m_log("could not build " + need.description());
    throw;
  }

  need.complete(built, (Clock::now() - start) / 1ms);
  cache::Record& record = built.record;
  m_log(fmt::format("built {} with {} in {} ms", need.description(), record.toolchain,
                    record.compile_ms));
  if (built.doubt.reason.empty()) {
    cache::Access copy;
    m_cache.add(access_for(session, need, copy), record, built.artifact);
  } else {
    m_cache.count_compile();
    const std::string complaint =
        fmt::format("{} is not cached, because {}", need.description(), built.doubt.reason);
    if (session.purpose == Purpose::prewarm) {
      throw Error(complaint);
    }
    session.access.warn(complaint);
  }
  cache::Entry entry{std::make_shared<cache::Record>(std::move(record)), std::move(built.artifact)};
  if (form_for(session, need) == cache::Form::file) {
    m_cache.unpack(session.access, entry);
  }
  return {std::move(entry), true, built.doubt};
}

}  // namespace opkiln::daemon
