#pragma once

#include <set>

#include "cache/digest.hpp"
#include "daemon/cli/commands.hpp"

namespace opkiln::daemon {

// The ids of the records that serve the lists of --file. Throws Error if one is not in the store.
std::set<cache::Digest> records_for_lists(const Invocation& invocation);

}  // namespace opkiln::daemon
