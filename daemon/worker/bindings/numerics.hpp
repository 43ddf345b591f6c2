// Numerical CPU code is left to the build's own compiler, whose speed and rounding its author
// knows. What remains, arithmetic on a few floats, is exact to both: neither may fuse or reorder
// it.
#pragma once

#include "daemon/worker/bindings/scope.hpp"

namespace opkiln::daemon {

// Of a function or variable that is in the object.
void refuse_numerical_code(const clang::Decl& declaration, SourceScope& scope);

}  // namespace opkiln::daemon
