#include "tests/simulator/instructions/float_formats.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace simulator {

FloatFormat FloatFormat::of(ptx::Kind kind) {
  switch (kind) {
    case ptx::Kind::bfloat:
      return {8, 7, true};
    case ptx::Kind::tf32:
      return {8, 10, true};
    case ptx::Kind::e4m3:
      return {4, 3, false};
    case ptx::Kind::e5m2:
      return {5, 2, true};
    default:
      return {5, 10, true};
  }
}

double FloatFormat::decode(u32 bits) const {
  const u32 magnitude = bits & (sign_bit() - 1);
  const u32 one = 1U << fraction_bits;
  const int exponent = static_cast<int>(magnitude >> fraction_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  double value = std::ldexp(magnitude % one + (exponent == 0 ? 0 : one),
                            std::max(exponent, 1) - bias - fraction_bits);
  if (magnitude >= sign_bit() - (has_infinity ? one : 1)) {
    value = magnitude % one == 0 ? INFINITY : NAN;
  }
  return (bits & sign_bit()) != 0 ? -value : value;
}

u32 FloatFormat::encode(double value, Rounding rounding, bool stays_finite) const {
  if (std::isnan(value)) {
    return sign_bit() - 1;
  }
  const u32 sign = std::signbit(value) ? sign_bit() : 0;
  const u32 beyond = sign_bit() - (has_infinity ? 1U << fraction_bits : 1);
  if (std::isinf(value)) {
    return sign | (stays_finite ? beyond - 1 : beyond);
  }
  const int least = 2 - (1 << (exponent_bits - 1));
  const int exponent = value == 0 ? least : std::max(std::ilogb(value), least);
  const double steps = round_to_whole(std::ldexp(value, fraction_bits - exponent), rounding);
  // The leading bit of `steps` adds one to the exponent's field, and a carry adds another.
  const u64 magnitude =
      (static_cast<u64>(exponent - least) << fraction_bits) + static_cast<u64>(std::fabs(steps));
  const bool rounds_inwards =
      rounding == Rounding::to_zero || rounding == (sign != 0 ? Rounding::up : Rounding::down);
  return sign | std::min<u64>(magnitude, stays_finite || rounds_inwards ? beyond - 1 : beyond);
}

double round_to_whole(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::to_zero:
      return std::trunc(value);
    case Rounding::down:
      return std::floor(value);
    case Rounding::up:
      return std::ceil(value);
    case Rounding::nearest_away:
      return std::round(value);
    default:
      return std::nearbyint(value);
  }
}

double add_rounding_to_odd(double a, double b) {
  const double sum = a + b;
  const double share_of_b = sum - a;
  const double error = (a - (sum - share_of_b)) + (b - share_of_b);
  const bool is_even = std::bit_cast<u64>(sum) % 2 == 0;
  return std::isfinite(sum) && error != 0 && is_even ? std::nextafter(sum, error * INFINITY) : sum;
}

}  // namespace simulator
