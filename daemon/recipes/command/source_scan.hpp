// Reads from their source what a link's CUDA files define, without compiling them.
#pragma once

#include "daemon/compile/worker_job.hpp"
#include "daemon/recipes/command/placeholder.hpp"

namespace opkiln::daemon {

struct ScannedSource {
  Placeholder placeholder;
  Definitions found;  // Its obstacle also covers its flags.
  Words targets;      // As "sm_90" and "compute_90".
};

// One for each CUDA file, in order. Files that start with the same includes share their parse.
std::vector<ScannedSource> scan_sources(const Session& link,
                                        const std::vector<Placeholder>& placeholders);

}  // namespace opkiln::daemon
