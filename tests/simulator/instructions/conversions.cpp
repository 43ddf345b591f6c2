// cvt. Most conversions go by way of a double or a 64-bit integer, and the common ones directly.
#include "tests/simulator/instructions/conversions.hpp"

#include <algorithm>

#include "tests/simulator/instructions/float_modifiers.hpp"

namespace simulator {
namespace {

using ptx::k_f32;
using ptx::k_f64;
using ptx::k_u64;

constexpr Type k_f16{Kind::real, 16};
constexpr Type k_bf16{Kind::bfloat, 16};

u64 extend(u64 value, u32 bits, bool is_signed) {
  const u64 sign = u64{is_signed} << (bits - 1);
  return ((value & ~u64{0} >> (64 - bits)) ^ sign) - sign;
}

__int128 clamp_to(__int128 value, u32 bits, bool is_signed) {
  const __int128 count = __int128{1} << (is_signed ? bits - 1 : bits);
  return std::clamp<__int128>(value, is_signed ? -count : 0, count - 1);
}

// The options are the width and signedness of the result, and then of the source.
template <bool Saturates>
void convert_integer(Warp& warp, const Instruction& instruction) {
  const auto [bits, is_signed, source_bits, was_signed] = instruction.options;
  Row<u64> values = warp.get_any(instruction.operands[1]);
  for (u64& value : values) {
    value = extend(value, source_bits, was_signed != 0);
    if constexpr (Saturates) {
      const __int128 exact = was_signed != 0 ? __int128{static_cast<i64>(value)} : __int128{value};
      value = clamp_to(exact, bits, is_signed != 0);
    }
    value = extend(value, bits, is_signed != 0);
  }
  warp.set_any(instruction.operands[0], values);
}

// From a double. The options are the result's width and signedness, and what NaN becomes.
void convert_to_integer(Warp& warp, const Instruction& instruction) {
  const Source<double> source(warp, instruction.operands[1]);
  Row<u64> values{};
  for_each_lane(warp.active, [&](u32 lane) {
    const double value = std::clamp(source[lane], -0x1p65, 0x1p65);
    values[lane] = std::isnan(value)
                       ? instruction.offset
                       : clamp_to(static_cast<__int128>(value), instruction.options[0],
                                  instruction.options[1] != 0);
  });
  warp.set_any(instruction.operands[0], values);
}

// From a double. The options are the kind, the rounding, .satfinite and .relu.
void convert_to_narrow_float(Warp& warp, const Instruction& instruction) {
  const auto kind = static_cast<Kind>(instruction.options[0]);
  const Source<double> source(warp, instruction.operands[1]);
  Row<u32> results{};
  for_each_lane(warp.active, [&](u32 lane) {
    const double value = instruction.options[3] != 0 && source[lane] < 0 ? 0 : source[lane];
    const u32 bits = FloatFormat::of(kind).encode(
        value, static_cast<Rounding>(instruction.options[1]), instruction.options[2] != 0);
    results[lane] = kind == Kind::tf32 ? bits << 13 : bits;
  });
  warp.set(instruction.operands[0], results);
}

Handler nearest_half_handler(Kind kind) {
  if (kind == Kind::real) {
    return lanewise([](float a) -> u32 {
      return std::isnan(a) ? 0x7fff : std::bit_cast<u16>(static_cast<_Float16>(a));
    });
  }
  return lanewise([](float a) -> u32 {
    const u32 bits = std::bit_cast<u32>(a);
    return std::isnan(a) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

class Conversion {
 public:
  explicit Conversion(Decoder& decoder)
      : m_decoder(decoder), m_to(decoder.take_type()), m_from(decoder.take_type()) {}

  void decode() {
    const Operand result = m_decoder.wide_operand(m_decoder.term(0), m_to);
    const Operand first = m_decoder.wide_operand(m_decoder.term(1), m_from);
    if (m_to.is_whole() && m_from.is_whole()) {
      emit_integer(m_saturates ? convert_integer<true> : convert_integer<false>, result, first,
                   m_to);
      return;
    }
    Decoder::expect(m_to.is_whole() || result.slot_size == slot_size_of(m_to));
    Decoder::expect(m_from.is_whole() || first.slot_size == slot_size_of(m_from));
    if (m_to.count == 1) {
      emit_element(result, first, 0);
      return;
    }
    // The first of two sources goes to the upper half.
    const bool is_packed = m_from.count == 2;
    const Operand low = m_decoder.temporary(ptx::k_u32);
    const Operand high = m_decoder.temporary(ptx::k_u32);
    emit_element(low, is_packed ? first : m_decoder.operand(2, m_from), 0);
    emit_element(high, first, is_packed ? 1 : 0);
    const Handler pack_bytes = lanewise([](u32 a, u32 b) { return a | b << 8; });
    m_decoder.emit(m_to.bits == 8 ? pack_bytes : pack_halves_handler(), {result, low, high});
  }

 private:
  void emit_integer(Handler handler, Operand result, Operand source, Type to) {
    m_decoder.emit(handler, {result, source}).options = {to.bits, to.is_signed(), m_from.bits,
                                                         m_from.is_signed()};
  }

  void emit_rounded_by_host(Handler handler, Operand result, Operand source) {
    if (m_rounding != Rounding::nearest_even) {
      emit_host_rounding(m_decoder, m_rounding);
    }
    m_decoder.emit(handler, {result, source});
    if (m_rounding != Rounding::nearest_even) {
      emit_host_rounding(m_decoder, Rounding::nearest_even);
    }
  }

  void emit_from_integer(Operand result, Operand source) {
    const Operand wide = m_decoder.temporary(k_u64);
    emit_integer(convert_integer<false>, wide, source, k_u64);
    if (m_to == k_f32 || m_to == k_f64) {
      const Handler handler = for_real(m_to, [&]<class T>(T) {
        return m_from.is_signed() ? lanewise([](i64 a) { return static_cast<T>(a); })
                                  : lanewise([](u64 a) { return static_cast<T>(a); });
      });
      emit_rounded_by_host(handler, result, wide);
      if (m_saturates) {
        m_decoder.emit(saturate_handler(m_to), {result, result});
      }
      return;
    }
    static constexpr auto to_odd = [](auto a) {
      return add_rounding_to_odd(static_cast<double>(a >> 32) * 0x1p32, static_cast<u32>(a));
    };
    const Handler handler = m_from.is_signed() ? lanewise([](i64 a) { return to_odd(a); })
                                               : lanewise([](u64 a) { return to_odd(a); });
    emit_from_double(result, m_decoder.compute(handler, k_f64, {wide}));
  }

  void emit_from_double(Operand result, Operand value) {
    if (m_to_whole) {
      const Handler round = [](Warp& warp, const Instruction& instruction) {
        Row<u64> values = warp.get_any(instruction.operands[1]);
        for (u64& bits : values) {
          bits = to_slot(round_to_whole(std::bit_cast<double>(bits),
                                        static_cast<Rounding>(instruction.options[0])));
        }
        warp.set(instruction.operands[0], values);
      };
      const Operand whole = m_decoder.temporary(k_f64);
      m_decoder.emit(round, {whole, value}).options = {static_cast<u32>(*m_to_whole)};
      value = whole;
    }
    if (m_to.is_whole()) {
      Instruction& instruction = m_decoder.emit(convert_to_integer, {result, value});
      instruction.options = {m_to.bits, m_to.is_signed()};
      const bool is_wide = m_from == k_f64 || m_to.bits == 64;
      instruction.offset =
          is_wide ? extend(u64{1} << (m_to.bits - 1), m_to.bits, m_to.is_signed()) : 0;
      return;
    }
    value = m_saturates ? m_decoder.compute(saturate_handler(k_f64), k_f64, {value}) : value;
    if (m_to == k_f64) {
      m_decoder.emit(copy_handler(k_f64), {result, value});
    } else if (m_to == k_f32) {
      emit_rounded_by_host(lanewise([](double a) { return static_cast<float>(a); }), result, value);
      if (m_flushes) {
        m_decoder.emit(flush_handler(k_f32), {result, result});
      }
    } else {
      m_decoder.emit(convert_to_narrow_float, {result, value}).options = {
          static_cast<u32>(m_to.kind), static_cast<u32>(m_rounding), m_stays_finite, m_rectifies};
    }
  }

  void emit_element(Operand result, Operand value, u32 element) {
    if (m_from.is_whole()) {
      emit_from_integer(result, value);
      return;
    }
    if (m_from == k_f64) {
      emit_from_double(result, value);
      return;
    }
    if (m_from != k_f32) {
      value = widen_element(m_decoder, value, m_from, element);
    } else if (m_flushes) {
      value = m_decoder.compute(flush_handler(k_f32), k_f32, {value});
    }
    const bool is_plain = !m_to_whole && !m_saturates && !m_stays_finite && !m_rectifies &&
                          m_rounding == Rounding::nearest_even;
    const Type single{m_to.kind, m_to.bits};
    if (is_plain && (single == k_f16 || single == k_bf16)) {
      m_decoder.emit(nearest_half_handler(m_to.kind), {result, value});
    } else if (is_plain && m_to == k_f32 && !m_flushes) {
      m_decoder.emit(copy_handler(k_f32), {result, value});
    } else {
      const Handler widen = lanewise([](float a) { return double{a}; });
      emit_from_double(result, m_decoder.compute(widen, k_f64, {value}));
    }
  }

  Decoder& m_decoder;
  Type m_to;
  Type m_from;
  Rounding m_rounding = take_rounding(m_decoder).value_or(Rounding::nearest_even);
  std::optional<Rounding> m_to_whole = take_rounding(m_decoder, true);
  bool m_flushes = m_decoder.take("ftz");
  bool m_saturates = m_decoder.take("sat");
  bool m_stays_finite = m_decoder.take("satfinite");
  bool m_rectifies = m_decoder.take("relu");
};

}  // namespace

Operand widen_element(Decoder& decoder, Operand source, Type type, u32 element) {
  static constexpr auto from_byte = [](Kind kind, u32 bits) {
    return static_cast<float>(FloatFormat::of(kind).decode(bits & 0xff));
  };
  Handler handler = nullptr;
  if (type.kind == Kind::real) {
    handler = lanewise([](u32 a, u32 shift) {
      return static_cast<float>(std::bit_cast<_Float16>(static_cast<u16>(a >> shift)));
    });
  } else if (type.kind == Kind::bfloat) {
    handler = lanewise([](u32 a, u32 shift) { return a >> shift << 16; });
  } else if (type.kind == Kind::e4m3) {
    handler = lanewise([](u32 a, u32 shift) { return from_byte(Kind::e4m3, a >> shift); });
  } else if (type.kind == Kind::e5m2) {
    handler = lanewise([](u32 a, u32 shift) { return from_byte(Kind::e5m2, a >> shift); });
  }
  return decoder.compute(handler, k_f32,
                         {source, decoder.constant(u64{element} * type.bits, ptx::k_u32)});
}

bool decode_conversion(Decoder& decoder) {
  if (decoder.name() == "cvt") {
    Conversion(decoder).decode();
  }
  return decoder.name() == "cvt";
}

}  // namespace simulator
