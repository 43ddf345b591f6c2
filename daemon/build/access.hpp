#pragma once

#include "cache/cache.hpp"
#include "client/caller.hpp"
#include "client/settings.hpp"

namespace opkiln::daemon {

// Warnings go to stderr, unless Access::warn is replaced.
cache::Access make_access(const client::Caller& caller, const client::Settings& settings);

}  // namespace opkiln::daemon
