// Arithmetic on integers.
#include <algorithm>
#include <limits>

#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

template <class T>
using Doubled =
    std::conditional_t<sizeof(T) == 8,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<std::is_signed_v<T>, i64, u64>>;

Handler sum_handler(bool subtracts, Type type) {
  return for_slot(type, [&]<class T>(T) {
    return subtracts ? lanewise([](T a, T b) { return a - b; })
                     : lanewise([](T a, T b) { return a + b; });
  });
}

Handler product_handler(std::string_view part, Type type) {
  if (part == "lo") {
    return for_slot(type, []<class T>(T) { return lanewise([](T a, T b) { return a * b; }); });
  }
  Decoder::expect(part == "hi" || (part == "wide" && type.bits < 64));
  return for_integer(type, [&]<class T>(T) {
    using Wide = std::conditional_t<sizeof(T) == 2, u32, u64>;
    return part == "hi" ? lanewise([](T a, T b) {
      return static_cast<T>(Doubled<T>{a} * b >> 8 * sizeof a);
    })
                        : lanewise([](T a, T b) { return static_cast<Wide>(Doubled<T>{a} * b); });
  });
}

// Division by zero has no defined result. GPUs give all ones.
template <class T, bool GivesRemainder>
T divide(T a, T b) {
  if (b == 0) {
    return static_cast<T>(-1);
  }
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) {
    return GivesRemainder ? 0 : static_cast<T>(-static_cast<u64>(a));
  }
  return GivesRemainder ? a % b : a / b;
}

Handler binary_integer_handler(std::string_view name, Type type) {
  return for_integer(type, [&]<class T>(T) {
    return name == "min"   ? lanewise([](T a, T b) { return std::min(a, b); })
           : name == "max" ? lanewise([](T a, T b) { return std::max(a, b); })
           : name == "div" ? lanewise([](T a, T b) { return divide<T, false>(a, b); })
           : name == "rem" ? lanewise([](T a, T b) { return divide<T, true>(a, b); })
                           : nullptr;
  });
}

Handler saturating_sum_handler(bool subtracts) {
  using Limits = std::numeric_limits<i32>;
  static constexpr auto clamp = [](i64 sum) -> i32 {
    return std::clamp<i64>(sum, Limits::min(), Limits::max());
  };
  return subtracts ? lanewise([](i32 a, i32 b) { return clamp(i64{a} - b); })
                   : lanewise([](i32 a, i32 b) { return clamp(i64{a} + b); });
}

// The operands are the result, two terms and the carry flag. The options say whether it subtracts,
// whether it reads the flag and whether it sets it.
template <class T>
void add_with_carry(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const Source<T> a(warp, operands[1]);
  const Source<T> b(warp, operands[2]);
  const Lanes carries_in = instruction.options[1] != 0 ? warp.predicate(operands[3]) : 0;
  Lanes carries_out = 0;
  Row<T> results;
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    const Doubled<T> term = Doubled<T>{b[lane]} + (carries_in >> lane & 1);
    const Doubled<T> sum = instruction.options[0] != 0 ? a[lane] - term : a[lane] + term;
    results[lane] = static_cast<T>(sum);
    carries_out |= static_cast<Lanes>(sum >> 8 * sizeof(T) & 1) << lane;
  }
  warp.set(operands[0], results);
  if (instruction.options[2] != 0) {
    warp.set_predicate(operands[3], carries_out);
  }
}

void emit_sum(Decoder& decoder, Type type, Operand a, Operand b) {
  const bool subtracts = decoder.name().starts_with("sub");
  const bool reads_carry = decoder.name().ends_with('c');
  const bool sets_carry = decoder.take("cc");
  const Operand result = decoder.operand(0, type);
  if (reads_carry || sets_carry) {
    decoder
        .emit(type.bits == 64 ? add_with_carry<u64> : add_with_carry<u32>,
              {result, a, b, decoder.linker.carry_flag()})
        .options = {subtracts, reads_carry, sets_carry};
  } else if (type == ptx::k_s32 && decoder.take("sat")) {
    decoder.emit(saturating_sum_handler(subtracts), {result, a, b});
  } else {
    decoder.emit(sum_handler(subtracts, type), {result, a, b});
  }
}

void decode_product(Decoder& decoder, Type type) {
  const std::string_view part = decoder.take_any({"lo", "hi", "wide"});
  const Type result{type.kind, static_cast<u8>(part == "wide" ? 2 * type.bits : type.bits)};
  const Handler multiply = product_handler(part, type);
  if (decoder.name() == "mul") {
    decoder.emit_plain(multiply, {result, type, type});
  } else {
    const Operand product =
        decoder.compute(multiply, result, {decoder.operand(1, type), decoder.operand(2, type)});
    emit_sum(decoder, result, product, decoder.operand(3, result));
  }
}

}  // namespace

bool decode_integer(Decoder& decoder, Type type) {
  const std::string_view name = decoder.name();
  if (name == "add" || name == "sub" || name == "addc" || name == "subc") {
    emit_sum(decoder, type, decoder.operand(1, type), decoder.operand(2, type));
  } else if (name == "mul" || name == "mad" || name == "madc") {
    decode_product(decoder, type);
  } else if (name == "neg") {
    decoder.emit(sum_handler(true, type),
                 {decoder.operand(0, type), decoder.constant(0, type), decoder.operand(1, type)});
  } else if (name == "abs") {
    const Handler handler = for_integer(type, []<class T>(T) {
      return lanewise([](T a) { return a > 0 ? a : static_cast<T>(-static_cast<u64>(a)); });
    });
    decoder.emit_plain(type.is_signed() ? handler : nullptr, {type, type});
  } else {
    decoder.emit_plain(binary_integer_handler(name, type), {type, type, type});
  }
  return true;
}

}  // namespace simulator
