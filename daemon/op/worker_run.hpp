#pragma once

#include <string>
#include <vector>

#include "daemon/build/scratch_dir.hpp"
#include "daemon/build/session.hpp"
#include "daemon/op/description.hpp"
#include "daemon/worker_job.hpp"

namespace opkiln::daemon {

std::vector<WorkerSource> worker_sources(const SourceSet& set);

// Throws Error with Clang's message if `what` does not compile.
WorkerResult run_worker(const Session& session, const WorkerJob& job, const ScratchDir& scratch,
                        const std::string& what);

// The toolchain of what the worker builds.
cache::Digest worker_fingerprint();
constexpr const char* k_worker_label = "embedded Clang 19";

}  // namespace opkiln::daemon
