// Precompiles torch's headers, or compiles a source after them if that gives what g++ would.
#pragma once

#include "daemon/compile/bindings_job.hpp"

namespace opkiln::daemon {

BindingsResult work_on_bindings(const BindingsJob& job);

}  // namespace opkiln::daemon
