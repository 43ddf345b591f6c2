// The process that holds a connection to a Ray cluster, which only Python can. Each driver is a Ray
// job with worker processes of its own, so all compiles for one cluster share one.
#pragma once

#include "daemon/build/session.hpp"

namespace opkiln::daemon {

// The variables that reach the driver.
Environment environment_for_ray(const client::Caller& caller);

// A socket on which ray_driver.py takes one task, and cancels it on closing. Starts the driver if
// none runs. Throws Error, with the remedy, if the cluster cannot be used.
Descriptor connect_to_ray_driver(const Session& session);

}  // namespace opkiln::daemon
