#pragma once

#include "cache/local/store.hpp"
#include "client/protocol/caller.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::daemon {

// The caller's store, for a command, with a running daemon's latest counts in it.
struct OpenedStore {
  explicit OpenedStore(const client::Caller& caller);
  ~OpenedStore();

  client::Settings settings;
  Words damage;  // Each is also printed when it is found.
  cache::Store store;
};

}  // namespace opkiln::daemon
