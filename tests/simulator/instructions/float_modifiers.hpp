// Rounding, .ftz and .sat, as instructions of their own around the one that computes.
#pragma once

#include <cmath>

#include "tests/simulator/instructions/float_formats.hpp"
#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {

// Takes .rn and the like, or with `to_whole` .rni and the like.
std::optional<Rounding> take_rounding(Decoder& decoder, bool to_whole = false);

// Makes the host round so, until the next such instruction.
void emit_host_rounding(Decoder& decoder, Rounding rounding);

// Makes a subnormal value a zero of its sign.
Handler flush_handler(Type type);
// Clamps to [0, 1], and makes NaN 0.
Handler saturate_handler(Type type);

// A number wins over NaN, and -0 is below +0.
template <class T>
T least_of(T a, T b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
T greatest_of(T a, T b) {
  return std::isnan(b) || a > b || (a == b && !std::signbit(a)) ? a : b;
}

}  // namespace simulator
