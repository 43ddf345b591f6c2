// An op's host code: by the embedded Clang where that can build it, else by $CXX.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/op/description.hpp"
#include "daemon/toolchain/cpu_target.hpp"

namespace opkiln::daemon {

bool asks_for_native(const CompileOptions& options);

// The artifact is a shared object, and the details are its functions.
Obtained obtain_op_library(Builder& builder, const Session& session, const OpDescription& op,
                           const CpuTarget& target);

}  // namespace opkiln::daemon
