// The threads behind Context::parallel_for: the process's OpenMP runtime, else a pool of our own.
#pragma once

#include <functional>

#include "client/protocol/requests.hpp"

namespace opkiln::client {

using ThreadWork = std::function<void(int thread)>;

// How many threads the calling thread should use now.
int thread_count(const Requester& requester);

// Calls `work` on this thread and on up to `threads` - 1 others, each with its own number below
// `threads`, and waits for them. Any one call must be able to do all the work, and none may throw.
void run_on_threads(int threads, const ThreadWork& work);

}  // namespace opkiln::client
