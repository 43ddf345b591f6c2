// Arithmetic on f16 and bf16, single or in pairs: computed as doubles, and rounded once.
#include "tests/simulator/instructions/float_modifiers.hpp"

namespace simulator {
namespace {

using HalfOperation = double(double a, double b, double c);

enum HalfFlag : u32 { k_flushes = 1, k_saturates = 2, k_rectifies = 4, k_keeps_nan = 8 };

u32 flushed(u32 bits, const FloatFormat& format) {
  const u32 magnitude = bits & (format.sign_bit() - 1);
  return magnitude >> format.fraction_bits == 0 ? bits & format.sign_bit() : bits;
}

u32 compute_half(const Instruction& instruction, std::array<u32, 3> sources) {
  const FloatFormat format = FloatFormat::of(static_cast<Kind>(instruction.options[0]));
  const u32 flags = instruction.options[2];
  const auto value_of = [&](u32 bits) {
    return format.decode((flags & k_flushes) != 0 ? flushed(bits, format) : bits);
  };
  const double a = value_of(sources[0]);
  const double b = value_of(sources[1]);
  double result = instruction.function_as<HalfOperation>()(a, b, value_of(sources[2]));
  if ((flags & k_keeps_nan) != 0 && std::isunordered(a, b)) {
    result = NAN;
  } else if ((flags & k_saturates) != 0) {
    result = result > 1 ? 1 : result > 0 ? result : 0;
  } else if ((flags & k_rectifies) != 0 && result < 0) {
    result = 0;
  }
  const u32 bits = format.encode(result, Rounding::nearest_even);
  return (flags & k_flushes) != 0 ? flushed(bits, format) : bits;
}

// The options are the kind, the count of elements, and the flags.
void compute_halves(Warp& warp, const Instruction& instruction) {
  Row<u32> results{};
  for_each_lane(warp.active, [&](u32 lane) {
    for (u32 shift = 0; shift < 16 * instruction.options[1]; shift += 16) {
      const auto source = [&](int index) {
        return warp.slots<u32>(instruction.operands[index])[lane] >> shift & 0xffff;
      };
      results[lane] |= compute_half(instruction, {source(1), source(2), source(3)}) << shift;
    }
  });
  warp.set(instruction.operands[0], results);
}

struct NamedHalfOperation {
  std::string_view name;
  std::size_t sources;
  HalfOperation* operation;
};

constexpr NamedHalfOperation k_half_operations[] = {
    {"add", 2, [](double a, double b, double) { return add_rounding_to_odd(a, b); }},
    {"sub", 2, [](double a, double b, double) { return add_rounding_to_odd(a, -b); }},
    {"mul", 2, [](double a, double b, double) { return a * b; }},
    {"fma", 3, [](double a, double b, double c) { return add_rounding_to_odd(a * b, c); }},
    {"min", 2, [](double a, double b, double) { return least_of(a, b); }},
    {"max", 2, [](double a, double b, double) { return greatest_of(a, b); }},
    {"neg", 1, [](double a, double, double) { return -a; }},
    {"abs", 1, [](double a, double, double) { return std::fabs(a); }},
    {"ex2", 1, [](double a, double, double) { return std::exp2(a); }},
    {"tanh", 1, [](double a, double, double) { return std::tanh(a); }},
};

}  // namespace

bool decode_half(Decoder& decoder, Type type) {
  for (const auto& [name, sources, operation] : k_half_operations) {
    if (name == decoder.name() && sources + 1 == decoder.count()) {
      decoder.take_all({"rn", "approx"});
      const u32 flags =
          (decoder.take("ftz") ? k_flushes : 0U) | (decoder.take("sat") ? k_saturates : 0U) |
          (decoder.take("relu") ? k_rectifies : 0U) | (decoder.take("NaN") ? k_keeps_nan : 0U);
      const auto operand = [&, last = sources](std::size_t index) {
        return decoder.operand(std::min(index, last), type);
      };
      Instruction& instruction =
          decoder.emit(compute_halves, {operand(0), operand(1), operand(2), operand(3)});
      instruction.options = {static_cast<u32>(type.kind), type.count, flags};
      instruction.set_function(operation);
      return true;
    }
  }
  return false;
}

}  // namespace simulator
