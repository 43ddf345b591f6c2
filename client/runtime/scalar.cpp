#include "client/runtime/scalar.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace opkiln::client {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(std::numeric_limits<long double>::digits >= 64);

template <class T>
T read_as(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class Real>
Stored store_real(double value, void* bytes) {
  const auto narrowed = static_cast<Real>(value);
  if (std::isfinite(value) && std::isinf(narrowed)) {
    return Stored::out_of_range;
  }
  std::memcpy(bytes, &narrowed, sizeof narrowed);
  return Stored::yes;
}

// The formats of 16 bits: a sign, an exponent, and then `fraction_bits`.
struct ShortFloat {
  int fraction_bits;

  static std::optional<ShortFloat> of(DType dtype) {
    return dtype == k_float16    ? std::optional(ShortFloat{10})
           : dtype == k_bfloat16 ? std::optional(ShortFloat{7})
                                 : std::nullopt;
  }

  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }
  int least_exponent() const { return 2 - (1 << (14 - fraction_bits)); }

  Stored store(double value, void* bytes) const {
    int magnitude = infinity() + (std::isnan(value) ? 1 << (fraction_bits - 1) : 0);
    if (std::isfinite(value)) {
      // A fraction that rounds up to a power of two carries into the exponent, as it should.
      const int exponent = std::max(std::ilogb(value), least_exponent());
      magnitude =
          (exponent - least_exponent()) * (1 << fraction_bits) +
          static_cast<int>(std::rint(std::ldexp(std::abs(value), fraction_bits - exponent)));
      if (magnitude >= infinity()) {
        return Stored::out_of_range;
      }
    }
    const auto bits = static_cast<u16>(magnitude | (std::signbit(value) ? 0x8000 : 0));
    std::memcpy(bytes, &bits, sizeof bits);
    return Stored::yes;
  }

  double load(u16 bits) const {
    const int magnitude = bits & 0x7fff;
    const int steps = std::max((magnitude >> fraction_bits) - 1, 0);
    const double size = magnitude > infinity() ? NAN
                        : magnitude == infinity()
                            ? INFINITY
                            : std::ldexp(magnitude - (steps << fraction_bits),
                                         least_exponent() + steps - fraction_bits);
    return bits == magnitude ? size : -size;
  }
};

Stored store_real(double value, DType dtype, void* bytes) {
  if (const auto format = ShortFloat::of(dtype)) {
    return format->store(value, bytes);
  }
  if (dtype == k_float32) {
    return store_real<float>(value, bytes);
  }
  return dtype == k_float64 ? store_real<double>(value, bytes) : Stored::wrong_type;
}

Stored store_integer(long double value, DType dtype, void* bytes) {
  if (dtype.code == DType::k_float || dtype.code == DType::k_bfloat) {
    return std::isfinite(value) ? store_real(static_cast<double>(value), dtype, bytes)
                                : Stored::out_of_range;
  }
  const bool is_signed = dtype.code == DType::k_int;
  const u64 highest = dtype.code == DType::k_bool ? 1 : ~u64{0} >> (64 - dtype.bits + is_signed);
  const i64 lowest = is_signed ? static_cast<i64>(~highest) : 0;
  if (value < lowest || value > highest) {
    return Stored::out_of_range;
  }
  const u64 bits = is_signed ? static_cast<i64>(value) : static_cast<u64>(value);
  std::memcpy(bytes, &bits, sizeof bits);
  return Stored::yes;
}

}  // namespace

std::optional<Argument::Value> load_scalar(DType dtype, const void* bytes) {
  if (dtype == k_float32) {
    return double{read_as<float>(bytes)};
  }
  if (dtype == k_float64) {
    return read_as<double>(bytes);
  }
  if (const auto format = ShortFloat::of(dtype)) {
    return format->load(read_as<u16>(bytes));
  }
  if (dtype.code == DType::k_bool) {
    return read_as<u8>(bytes) != 0;
  }
  if (dtype.code > DType::k_uint || dtype.lanes != 1 || dtype.bits < 8 || dtype.bits > 64) {
    return std::nullopt;
  }
  u64 bits = 0;
  std::memcpy(&bits, bytes, dtype.bytes());
  if (dtype.code == DType::k_uint) {
    return Integer{static_cast<long double>(bits)};
  }
  const int unused = 64 - dtype.bits;
  return Integer{static_cast<long double>(static_cast<i64>(bits << unused) >> unused)};
}

Stored store_scalar(const Argument::Value& value, DType dtype, void* bytes) {
  if (const auto* real = std::get_if<double>(&value)) {
    return store_real(*real, dtype, bytes);
  }
  if (const auto* integer = std::get_if<Integer>(&value)) {
    return store_integer(integer->value, dtype, bytes);
  }
  if (const auto* flag = std::get_if<bool>(&value)) {
    return store_integer(*flag, dtype, bytes);
  }
  return Stored::wrong_type;
}

}  // namespace opkiln::client
