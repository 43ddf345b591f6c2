#pragma once

#include <functional>
#include <string>

#include "cache/cache.hpp"
#include "client/caller.hpp"
#include "client/settings.hpp"

namespace opkiln::daemon {

enum class Purpose {
  serve,    // A load: whatever runs on the caller's machine will do.
  prewarm,  // Exactly the named targets, to be kept longest.
  check,    // As prewarm, but only says whether there is a record.
  explain,  // As serve, but only says whether there is a record.
};

// Everything that one request brings with it.
struct Session {
  Session(client::Caller asking, Purpose wanted_for);

  client::Caller caller;
  client::Settings settings;
  cache::Access access;
  Purpose purpose;
  std::function<void(const std::string&)> progress = [](const std::string&) {};

  bool wants_exact_target() const {
    return purpose == Purpose::prewarm || purpose == Purpose::check;
  }
  bool may_compile() const {
    return !settings.no_compile && purpose != Purpose::check && purpose != Purpose::explain;
  }
};

}  // namespace opkiln::daemon
