// Logic, shifts and bit fields.
#include <algorithm>

#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

using ptx::k_u32;

template <class T>
constexpr u32 k_bits_in = 8 * sizeof(T);

template <class Function>
void combine_predicates(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  warp.set_predicate(operands[0],
                     Function{}(warp.predicate(operands[1]), warp.predicate(operands[2])));
}

template <class Function>
Handler bitwise_handler(Type type) {
  return type == ptx::k_pred ? combine_predicates<Function> : for_slot(type, []<class T>(T) {
    return lanewise([](T a, T b) { return Function{}(a, b); });
  });
}

constexpr u64 low_bits(u32 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

template <class T>
T shift_right(T value, u32 count) {
  if constexpr (std::is_signed_v<T>) {
    return value >> std::min(count, k_bits_in<T> - 1);
  } else {
    return count < k_bits_in<T> ? value >> count : 0;
  }
}

// Past its top bit, a signed value goes on with its sign.
template <class T>
T extract_field(T value, u32 position, u32 length) {
  const u64 mask = low_bits(length & 0xff);
  const u64 field = static_cast<u64>(shift_right(value, position & 0xff)) & mask;
  const bool is_negative = std::is_signed_v<T> && (field & ~(mask >> 1)) != 0;
  return static_cast<T>(is_negative ? field | ~mask : field);
}

template <class T>
T insert_field(T field, T into, u32 position, u32 length) {
  position &= 0xff;
  if (position >= k_bits_in<T>) {
    return into;
  }
  const T mask = low_bits(length & 0xff) << position;
  return (into & ~mask) | (field << position & mask);
}

template <class T>
T reverse_bits(T value) {
  T reversed = 0;
  for (u32 bit = 0; bit < k_bits_in<T>; ++bit) {
    reversed = reversed << 1 | (value >> bit & 1);
  }
  return reversed;
}

// The position of the highest bit that differs from the sign, or all ones.
template <class T>
u32 find_top_bit(T value) {
  using Unsigned = std::make_unsigned_t<T>;
  return std::bit_width(static_cast<Unsigned>(std::cmp_less(value, 0) ? ~value : value)) - 1;
}

u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (u32 index = 0; index < 4; ++index) {
    const u32 selector = selectors >> 4 * index;
    const u32 byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 0xff;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * index;
  }
  return result;
}

u32 look_up_logic(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    const u32 matches = ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b);
    result |= matches & ((row & 1) != 0 ? c : ~c) & -(table >> row & 1);
  }
  return result;
}

void decode_funnel_shift(Decoder& decoder, Type type) {
  const Handler limit = decoder.take("clamp")  ? lanewise([](u32 n) { return std::min(n, 32U); })
                        : decoder.take("wrap") ? lanewise([](u32 n) { return n & 31; })
                                               : nullptr;
  const Operand count = decoder.compute(limit, k_u32, {decoder.operand(3, k_u32)});
  const Handler left = lanewise(
      [](u32 low, u32 high, u32 n) -> u32 { return (u64{high} << 32 | low) << (n & 63) >> 32; });
  const Handler right =
      lanewise([](u32 low, u32 high, u32 n) -> u32 { return (u64{high} << 32 | low) >> (n & 63); });
  const std::string_view direction = decoder.take_any({"l", "r"});
  Decoder::expect(!direction.empty() && type.bits == 32);
  decoder.emit(direction == "l" ? left : right, {decoder.operand(0, type), decoder.operand(1, type),
                                                 decoder.operand(2, type), count});
}

void decode_shift(Decoder& decoder, Type type) {
  const Handler left = for_slot(type, []<class T>(T) {
    return lanewise([](T a, u32 n) -> T { return n < k_bits_in<T> ? a << n : 0; });
  });
  const Handler right = for_integer(
      type, []<class T>(T) { return lanewise([](T a, u32 n) { return shift_right(a, n); }); });
  decoder.emit_plain(decoder.name() == "shl" ? left : right, {type, type, k_u32});
}

void decode_logic(Decoder& decoder, Type type) {
  if (decoder.name() == "not") {
    decoder.emit(logic_handler("xor", type), {decoder.operand(0, type), decoder.operand(1, type),
                                              decoder.constant(~u64{0}, type)});
  } else {
    decoder.emit_plain(logic_handler(decoder.name(), type), {type, type, type});
  }
}

void decode_bit_count(Decoder& decoder, Type type) {
  const Handler handler = for_slot(type, [&]<class T>(T) {
    return decoder.name() == "popc" ? lanewise([](T a) -> u32 { return std::popcount(a); })
                                    : lanewise([](T a) -> u32 { return std::countl_zero(a); });
  });
  decoder.emit_plain(handler, {k_u32, type});
}

void decode_top_bit(Decoder& decoder, Type type) {
  const bool gives_shift = decoder.take("shiftamt");
  const Handler handler = for_integer(type, [&]<class T>(T) {
    return gives_shift ? lanewise([](T a) {
      return find_top_bit(a) == ~0U ? ~0U : k_bits_in<T> - 1 - find_top_bit(a);
    })
                       : lanewise([](T a) { return find_top_bit(a); });
  });
  decoder.emit_plain(handler, {k_u32, type});
}

void decode_reversal(Decoder& decoder, Type type) {
  decoder.emit_plain(
      for_slot(type, []<class T>(T) { return lanewise([](T a) { return reverse_bits(a); }); }),
      {type, type});
}

void decode_extraction(Decoder& decoder, Type type) {
  const Handler handler = for_integer(type, []<class T>(T) {
    return lanewise([](T a, u32 at, u32 length) { return extract_field(a, at, length); });
  });
  decoder.emit_plain(handler, {type, type, k_u32, k_u32});
}

void decode_insertion(Decoder& decoder, Type type) {
  const Handler handler = for_slot(type, []<class T>(T) {
    return lanewise([](T a, T b, u32 at, u32 length) { return insert_field(a, b, at, length); });
  });
  decoder.emit_plain(handler, {type, type, type, k_u32, k_u32});
}

void decode_permutation(Decoder& decoder, Type type) {
  decoder.emit_plain(lanewise([](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); }),
                     {type, type, type, type});
}

void decode_logic_table(Decoder& decoder, Type type) {
  decoder.emit_plain(
      lanewise([](u32 a, u32 b, u32 c, u32 table) { return look_up_logic(a, b, c, table); }),
      {type, type, type, type, type});
}

}  // namespace

Handler logic_handler(std::string_view name, Type type) {
  return name == "and"  ? bitwise_handler<std::bit_and<>>(type)
         : name == "or" ? bitwise_handler<std::bit_or<>>(type)
                        : bitwise_handler<std::bit_xor<>>(type);
}

bool decode_bits(Decoder& decoder) {
  static constexpr std::pair<std::string_view, void (*)(Decoder&, Type)> k_decoders[] = {
      {"and", decode_logic},        {"or", decode_logic},         {"xor", decode_logic},
      {"not", decode_logic},        {"shl", decode_shift},        {"shr", decode_shift},
      {"shf", decode_funnel_shift}, {"popc", decode_bit_count},   {"clz", decode_bit_count},
      {"bfind", decode_top_bit},    {"brev", decode_reversal},    {"bfe", decode_extraction},
      {"bfi", decode_insertion},    {"prmt", decode_permutation}, {"lop3", decode_logic_table}};
  for (const auto& [name, decode] : k_decoders) {
    if (name == decoder.name()) {
      decode(decoder, decoder.take_type());
      return true;
    }
  }
  return false;
}

}  // namespace simulator
