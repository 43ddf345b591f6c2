// Requests to a daemon that is already running. None of them starts one.
#pragma once

#include <optional>

#include "client/protocol/caller.hpp"

namespace opkiln::client {

std::optional<int> daemon_process_id(const Caller& caller);

// Has it write its counters to the store.
void flush_daemon(const Caller& caller);

// The daemon ends with a job's container or allocation, so the job gives its uploads a bounded
// time. These tell the user of any that are left, and do not throw.
void await_uploads(const Caller& caller);
void await_uploads_at_exit(const Caller& caller);

// Returns once it has gone; false if there was none. Waiting clients start a new one.
bool stop_daemon(const Caller& caller);

}  // namespace opkiln::client
