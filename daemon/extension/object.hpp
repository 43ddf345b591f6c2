// One source of an extension, compiled.
#pragma once

#include "daemon/extension/job.hpp"

namespace opkiln::daemon {

// Its inputs go by the numbers of a CompilerInput's roots.
Obtained obtain_object(const ExtensionJob& job, const ExtensionUnit& unit);

}  // namespace opkiln::daemon
