// Runs the threads of one block as fibers.
#pragma once

#include "tests/driver/shim/abi.hpp"

namespace shim {

// The caller sets blockIdx, blockDim and gridDim. Each warp runs alone until it reaches a barrier,
// and each lane until it needs another, so a read that lacks its barrier sees stale data in one of
// the two orders.
void run_block(const Kernel& kernel, void* const* arguments, bool backwards);

}  // namespace shim
