// The options that are known to change only an object and its messages. A command with any other is
// left to the compiler.
#pragma once

#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

// Whether the compiler reads `flag` as parse_flags does, and a record can replay all that it does.
// Throws Error if an option that it passes on lacks its value.
bool is_cacheable(const Flag& flag, Dialect dialect);

}  // namespace opkiln::daemon
