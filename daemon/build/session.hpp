#pragma once

#include "cache/cache.hpp"
#include "client/protocol/requests.hpp"
#include "client/protocol/settings.hpp"
#include "daemon/build/executor.hpp"

namespace opkiln::daemon {

enum class Purpose {
  serve,    // A load: whatever runs on the caller's machine will do.
  prewarm,  // Exactly the named targets, to be kept longest.
  check,    // As prewarm, but only says whether there is a record.
  explain,  // As serve, but only says whether there is a record.
};

// Not an Error, so that nothing takes it for a fault to work around.
struct Abandoned : std::runtime_error {
  Abandoned() : std::runtime_error("nobody waits for this build any more") {}
};

// Everything that one request brings with it. By default it talks to stderr.
struct Session {
  Session(client::Caller asking, Purpose wanted_for);

  client::Caller caller;
  client::Settings settings;
  cache::Access access;
  Purpose purpose;
  client::ReplyOptions reply;
  Report progress = [](const std::string&) {};
  std::function<bool()> is_abandoned = [] { return false; };
  std::function<void(const cache::Record&)> note_jit_record = [](const cache::Record&) {};
  const Executor* executor = find_executor(settings.executor);
  std::optional<Resources> remote_resources;  // If set, the executor runs the units that it can.

  bool wants_exact_target() const {
    return purpose == Purpose::prewarm || purpose == Purpose::check;
  }
  bool may_compile() const {
    return !settings.no_compile && purpose != Purpose::check && purpose != Purpose::explain;
  }

  cache::Lookup widest_lookup() const {
    return may_compile() || purpose == Purpose::explain ? cache::Lookup::everywhere
                                                        : cache::Lookup::insistent;
  }

  // How many compilers may run here for this caller: its MAX_JOBS, or the cores.
  int job_limit() const;
  // How many builds to ask for at once, since most then wait for the team store or the executor.
  int useful_width() const;

  // For OPKILN_VERBOSE.
  template <class... Values>
  void trace(fmt::format_string<Values...> format, Values&&... values) const {
    if (settings.verbose) {
      access.warn(fmt::format(format, std::forward<Values>(values)...));
    }
  }

  // Throws Abandoned if the request is.
  void checkpoint() const;

  // Runs a compiler within the caller's limits, and for no longer than it is waited for.
  Outcome run(Command command) const;
};

}  // namespace opkiln::daemon
