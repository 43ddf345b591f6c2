// The link's part of `opkiln install --lazy`: stubs take the place of the CUDA files that can be
// loaded late. What building those takes is left for opkiln/_packages/lazy, among the placeholders:
//
//   deferrals/ID.json  The link and its deferred files.
//   deferrals/ID.so    The library as it was linked.
//   deferrals/files/   Their sources and headers and the link's objects, under their whole paths.
#pragma once

#include "daemon/recipes/command/link.hpp"

namespace opkiln::daemon {

// Does nothing unless the install is lazy. Whatever stays among the link's placeholders must be
// compiled as ever.
void defer_files(const Session& session, PendingLink& link);

// Whether a deferred command gets the install's value of that variable, and not the job's.
bool is_replayed(std::string_view name);

}  // namespace opkiln::daemon
