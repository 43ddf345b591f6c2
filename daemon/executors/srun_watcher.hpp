// Runs srun so that its job or step cannot outlive the request for it.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

// Returns srun's status. SIGTERM cancels the step. This is for a process of its own, because that
// signal also comes when the process that wanted the step has been killed.
int watch_srun(Words command);

}  // namespace opkiln::daemon
