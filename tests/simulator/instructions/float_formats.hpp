// The formats that the host has no arithmetic for.
#pragma once

#include "tests/simulator/ptx/syntax.hpp"

namespace simulator {

enum class Rounding : u8 { nearest_even, to_zero, down, up, nearest_away };

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity;

  // Of an element of f16, bf16, tf32, e4m3 or e5m2.
  static FloatFormat of(ptx::Kind kind);

  double decode(u32 bits) const;
  // With `stays_finite`, what is too large becomes the largest finite value.
  u32 encode(double value, Rounding rounding, bool stays_finite = false) const;

  u32 sign_bit() const { return 1U << (exponent_bits + fraction_bits); }
};

double round_to_whole(double value, Rounding rounding);

// The sum, with its last bit set if it is inexact, so that a second rounding is right.
double add_rounding_to_odd(double a, double b);

}  // namespace simulator
