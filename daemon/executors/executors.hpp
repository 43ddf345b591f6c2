// The table of executors. To add one, write its file and give it a row in executors.cpp.
#pragma once

#include "daemon/build/executor.hpp"

namespace opkiln::daemon {

constexpr std::string_view k_executor_command = "_executor";

const Executor& slurm_executor();
const Executor& ray_executor();

// Returns the exit status.
int run_executor_helper(const std::string& setting, const Words& arguments);

// As Executor::rank, by whichever scheduler has started this process.
std::string scheduler_rank(const Environment& environment);

}  // namespace opkiln::daemon
