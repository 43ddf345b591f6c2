// Orders to a daemon that is already running. None of them starts one.
#pragma once

#include <optional>

#include "client/protocol/caller.hpp"

namespace opkiln::client {

std::optional<int> daemon_process_id(const Caller& caller);

// Has it write its counters to the store.
void flush_daemon(const Caller& caller);

// Returns once it has gone; false if there was none. Waiting clients start a new one.
bool stop_daemon(const Caller& caller);

}  // namespace opkiln::client
