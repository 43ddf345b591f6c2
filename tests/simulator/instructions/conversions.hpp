#pragma once

#include "tests/simulator/instructions/decoder.hpp"

namespace simulator {

// One element of a float that is narrower than f32, as an f32 in a temporary.
Operand widen_element(Decoder& decoder, Operand source, Type type, u32 element);

}  // namespace simulator
