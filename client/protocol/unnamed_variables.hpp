#pragma once

namespace opkiln::client {

// A kernel list has a variable of this name if kernels can write a function's static variable or an
// instance of a variable template. Only a compiled image says which of those exist.
constexpr const char* k_unnamed_variables = "opkiln::unnamed_variables";

}  // namespace opkiln::client
