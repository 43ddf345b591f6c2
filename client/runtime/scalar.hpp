// Numbers as the bytes of a C type.
#pragma once

#include <optional>

#include "client/runtime/argument.hpp"

namespace opkiln::client {

// Nothing unless `dtype` is bool, an integer or a float of 16 to 64 bits.
std::optional<Argument::Value> load_scalar(DType dtype, const void* bytes);

enum class Stored { yes, wrong_type, out_of_range };

// Writes 8 bytes, of which the first are the value.
Stored store_scalar(const Argument::Value& value, DType dtype, void* bytes);

}  // namespace opkiln::client
