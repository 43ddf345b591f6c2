#pragma once

#include "daemon/prewarm/list.hpp"

namespace opkiln::daemon {

// A list names the files of the Python environment that it was recorded in. Where those are absent,
// this points the entry at the caller's own.
void relocate(ListEntry& entry, const client::Caller& caller);

}  // namespace opkiln::daemon
