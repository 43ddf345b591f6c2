// What CUDA sources define for other files, and whether loading one late would change anything.
#pragma once

#include "daemon/compile/worker_job.hpp"

namespace opkiln::daemon {

// The job's first source is the text that all the others start with, and is parsed only once. There
// is an entry for each of the others.
std::vector<Definitions> list_definitions(const WorkerJob& job, const Words& arguments);

}  // namespace opkiln::daemon
