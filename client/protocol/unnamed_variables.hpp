#pragma once

namespace opkiln::client {

// A kernel list has a variable of this name if kernels can write a function's static variable or an
// instance of a variable template. Only a compiled image says which of those exist.
constexpr const char* k_unnamed_variables = "opkiln::unnamed_variables";

// And one of this name if they could store a variable's address in a tensor of any type.
constexpr const char* k_reinterpreted_memory = "opkiln::reinterpreted_memory";

}  // namespace opkiln::client
