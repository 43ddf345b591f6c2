// Changes to flags that a package fixed for an older torch or nvcc. Each function returns a
// sentence for the user if it changed something, and else nothing.
#pragma once

#include "daemon/inputs/inputs.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {

// To the C++ standard that torch asks for, if its headers are in one of `roots`.
std::string raise_standard(Words& words, Dialect dialect, const Roots& roots);

}  // namespace opkiln::daemon
