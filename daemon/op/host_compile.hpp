// Builds an op's host code: with the embedded Clang where that can, else with $CXX.
#pragma once

#include <memory>

#include "daemon/build/need.hpp"
#include "daemon/host/cpu_target.hpp"
#include "daemon/host/system_compiler.hpp"
#include "daemon/op/description.hpp"

namespace opkiln::daemon {

bool asks_for_native(const CompileOptions& options);

// $CXX as this op would use it; null if the caller has none.
std::shared_ptr<const SystemCompiler> system_compiler_for(const Session& session,
                                                          const OpDescription& op,
                                                          const CpuTarget& target);

Built compile_host(const Session& session, const OpDescription& op, const CpuTarget& target);

}  // namespace opkiln::daemon
