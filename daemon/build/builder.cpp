#include "daemon/build/builder.hpp"

#include <thread>

#include "daemon/build/miss.hpp"
#include "daemon/build/waits.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// What a build takes here while its compiler runs on another machine.
constexpr std::uint64_t k_remote_job_bytes = 48 << 20;

// Requests that share a build and agree in this would fail alike, so one's error can stand for all.
cache::Digest failure_key_of(const Session& session, const BuildRequest& request) {
  RequestKey key("failure");
  key.add("request", request.failure_key);
  key.add("timeout", std::to_string(session.settings.compile_timeout.count()));
  key.add("address space", std::to_string(session.caller.address_space));
  key.add("packages", session.caller.package_dirs);
  for (const char* name : {"PATH", "CUDA_HOME", "CONDA_PREFIX", "LD_LIBRARY_PATH", "TMPDIR"}) {
    key.add(name, variable(session.caller.environment, name).value_or(""));
  }
  return key.digest();
}

// Whoever names another compiler, or has fixed a header, must not wait for the earlier build.
cache::Digest identity_of(const Session& session, const BuildRequest& request) {
  return cache::Digest::of(
      join({request.key.text(), request.target, session.settings.nvrtc, session.settings.nvcc,
            variable(session.caller.environment, "CXX").value_or(""), request.present_inputs()},
           "\n"));
}

cache::Form form_for(const Session& session, const BuildRequest& request) {
  return request.caller_has_copy             ? cache::Form::unread
         : request.is_copied                 ? cache::Form::file_if_large
         : !request.is_loaded                ? cache::Form::bytes
         : session.purpose != Purpose::serve ? cache::Form::none
         : session.reply.in_memory           ? cache::Form::bytes
                                             : cache::Form::file;
}

// Returns the session's, unless it needs `copy`.
const cache::Access& access_for(const Session& session, const BuildRequest& request,
                                cache::Access& copy) {
  if (!request.is_withheld) {
    return session.access;
  }
  copy = session.access;
  copy.withholds = true;
  return copy;
}

void report_wait(const Session& session, std::string_view wait, const BuildRequest& request) {
  session.progress(std::string(wait) + request.description());
}

}  // namespace

Obtained Builder::obtain(const Session& session, const BuildRequest& request) {
  const bool may_compile = session.may_compile();
  if (auto hit =
          find(session, request, may_compile ? cache::Lookup::local : session.widest_lookup())) {
    return {std::move(*hit)};
  }
  if (!may_compile) {
    throw Miss(m_cache, session, request);
  }
  return fetch_or_compile_once(session, request);
}

std::optional<cache::Entry> Builder::find(const Session& session, const BuildRequest& request,
                                          cache::Lookup lookup) {
  const auto rank = [&](const cache::Record& record) {
    const Verdict verdict = request.verdict_on(session, record);
    if (!verdict.rank) {
      session.trace("{}: a build by {} does not serve: {}", request.description(), record.toolchain,
                    verdict.mismatch);
    }
    return verdict.rank;
  };
  const cache::Digest key = request.key.digest();
  cache::Access copy;
  auto hit = m_cache.find(access_for(session, request, copy), key, rank, lookup,
                          {form_for(session, request)});
  session.trace("{}: {} for key {:.12}{}", request.description(), hit ? "hit" : "miss", key.hex(),
                lookup == cache::Lookup::local || session.settings.remote.empty()
                    ? ""
                    : ", with the remote cache");
  if (hit && !hit->record->messages.empty() &&
      (session.settings.verbose || session.reply.with_warnings)) {
    session.access.warn(hit->record->messages);
  }
  return hit;
}

// One key can stand for different builds, with other headers or another compiler. So whoever
// waited judges the result like any record, and builds for itself if it does not serve.
Obtained Builder::fetch_or_compile_once(const Session& session, const BuildRequest& request) {
  const cache::Digest failure_key = failure_key_of(session, request);
  while (true) {
    session.checkpoint();
    const cache::Digest identity = identity_of(session, request);
    std::unique_lock lock(m_mutex);
    const auto [known, leads] =
        m_pending.try_emplace(identity, std::make_shared<PendingBuild>(failure_key));
    const std::shared_ptr<PendingBuild> pending = known->second;
    const auto waiter = pending->waiters.insert(pending->waiters.end(), &session);
    lock.unlock();
    if (leads) {
      lead(session, request, identity, *pending);
    } else {
      report_wait(session, k_waits_for_other_build, request);
    }
    while (pending->outcome.wait_for(100ms) != std::future_status::ready &&
           !session.is_abandoned()) {
    }
    lock.lock();
    pending->waiters.erase(waiter);
    lock.unlock();
    if (pending->outcome.wait_for(0s) != std::future_status::ready) {
      throw Abandoned();
    }

    const auto& [result, error] = pending->outcome.get();
    const bool is_alike = pending->failure_key == failure_key;
    if (error && is_alike) {
      throw Error(*error);
    }
    if (leads && result.entry.record) {
      return result;
    }
    if (auto hit = find(session, request, cache::Lookup::local)) {
      return {std::move(*hit)};
    }
    // It could not be stored. What no key covers is the same only in the same folders.
    if (result.compiled && !result.uncacheable.has_input_changed &&
        (is_alike || result.uncacheable.reason.empty()) &&
        (result.entry.file.empty() || form_for(session, request) == cache::Form::file) &&
        request.judge(*result.entry.record).rank) {
      return {result.entry, false, result.uncacheable};
    }
  }
}

void Builder::lead(Session session, const BuildRequest& request, const cache::Digest& identity,
                   PendingBuild& pending) {
  session.is_abandoned = [&] {
    const std::lock_guard lock(m_mutex);
    return std::ranges::all_of(pending.waiters,
                               [](auto* waiter) { return waiter->is_abandoned(); });
  };
  BuildOutcome outcome;
  try {
    // Another daemon on this store may be at it. One that has been stopped must not stop us.
    const auto exclusive = await_lock(session, request, identity, session.settings.compile_timeout);
    auto hit = find(session, request, cache::Lookup::everywhere);
    outcome.result = hit ? Obtained{std::move(*hit)} : compile(session, request);
  } catch (const Abandoned&) {
    m_log("nobody waits for " + request.description() + " any more");
  } catch (const std::exception& error) {
    outcome.error = error.what();
  }
  const std::lock_guard lock(m_mutex);
  m_pending.erase(identity);
  pending.promise.set_value(std::move(outcome));
}

std::shared_ptr<void> Builder::await_lock(const Session& session, const BuildRequest& request,
                                          const cache::Digest& name,
                                          std::chrono::duration<double> limit) {
  const auto timeout = Clock::now() + limit;
  auto exclusive = m_cache.try_lock_build(name);
  if (!exclusive) {
    report_wait(session, k_waits_for_other_build, request);
  }
  while (!exclusive && Clock::now() < timeout) {
    std::this_thread::sleep_for(10ms);
    session.checkpoint();
    exclusive = m_cache.try_lock_build(name);
  }
  return exclusive;
}

Obtained Builder::compile(const Session& session, const BuildRequest& request) {
  request.prepare(session);
  Clock::time_point start;
  Built built;
  const auto build = [&](const Demand& demand, const std::optional<Resources>& remote) {
    std::string_view reported = k_waits_for_core;
    const auto while_waiting = [&] {
      session.checkpoint();
      const std::string_view wait = is_short_of_memory() ? k_waits_for_memory : k_waits_for_core;
      if (std::exchange(reported, wait) != wait) {
        report_wait(session, wait, request);
      }
    };
    const auto when_admitted = [&](const Admission::MustYield& must_yield) {
      reported = {};
      Session admitted = session;
      admitted.is_abandoned = [&] { return session.is_abandoned() || must_yield(); };
      admitted.remote_resources = remote;
      session.progress("compiling " + request.description() +
                       (remote ? " on " + session.executor->name() : ""));
      start = Clock::now();
      built = request.build(admitted);
    };
    m_admission.run(demand, while_waiting, when_admitted);
  };
  const auto build_remotely = [&] {
    try {
      build({.bytes = k_remote_job_bytes, .takes_core = false},
            Resources{request.expected_memory, request.cores});
      return true;
    } catch (const RunLocally& reason) {
      session.trace("{} is compiled here: {}", request.description(), reason.what());
      return false;
    }
  };
  try {
    if (!request.may_run_remotely || session.executor == nullptr || !build_remotely()) {
      report_wait(session, k_waits_for_core, request);
      build({session.job_limit(), request.expected_memory, request.memory_family}, std::nullopt);
    }
  } catch (const Error&) {
    m_cache.count_compile();
    m_log("could not build " + request.description());
    throw;
  }

  request.complete(built, (Clock::now() - start) / 1ms);
  cache::Record& record = built.record;
  m_log(fmt::format("built {} with {} in {} ms", request.description(), record.toolchain,
                    record.compile_ms));
  if (built.uncacheable.reason.empty()) {
    cache::Access copy;
    m_cache.add(access_for(session, request, copy), record, built.artifact);
  } else {
    m_cache.count_compile();
    const std::string complaint = fmt::format("{} is not cached, because {}", request.description(),
                                              built.uncacheable.reason);
    if (session.purpose == Purpose::prewarm) {
      throw Error(complaint);
    }
    session.access.warn(complaint);
  }
  cache::Entry entry{std::make_shared<cache::Record>(std::move(record)), std::move(built.artifact)};
  if (form_for(session, request) == cache::Form::file) {
    m_cache.deliverer().move_to_file(session.access, entry);
  }
  return {std::move(entry), true, built.uncacheable};
}

}  // namespace opkiln::daemon
