// Whole wheels of packages, which the caller builds. Each is one record, whose artifact is its
// file.
#pragma once

#include "client/protocol/wheels.hpp"
#include "daemon/build/session.hpp"

namespace opkiln::daemon {

using ListedWheels = std::vector<client::ListedWheel>;

// Local ones first.
ListedWheels find_wheels(cache::Cache& cache, const Session& session,
                         const client::WheelSpec& spec);
ListedWheels wheels_named(cache::Cache& cache, const Session& session, const std::string& name);

// The path of a file that lasts for as long as `lease` is held. Empty if the wheel is gone.
std::string fetch_wheel(cache::Cache& cache, const Session& session, const client::WheelSpec& spec,
                        std::shared_ptr<void>& lease);

void keep_wheel(cache::Cache& cache, const Session& session, const client::WheelSpec& spec);

}  // namespace opkiln::daemon
