// setp, set and selp.
#include "tests/simulator/instructions/conversions.hpp"
#include "tests/simulator/instructions/float_modifiers.hpp"

namespace simulator {
namespace {

using ptx::k_pred;

// A relation is the set of these for which it holds.
enum Outcome : u32 { k_less = 1, k_equal = 2, k_greater = 4, k_unordered = 8 };

u32 take_relation(Decoder& decoder) {
  static constexpr std::pair<std::string_view, u32> k_relations[] = {
      {"lt", k_less},
      {"le", k_less | k_equal},
      {"eq", k_equal},
      {"gt", k_greater},
      {"ge", k_greater | k_equal},
      {"ne", k_less | k_greater},
      {"lo", k_less},
      {"ls", k_less | k_equal},
      {"hi", k_greater},
      {"hs", k_greater | k_equal},
      {"nan", k_unordered},
      {"num", k_less | k_equal | k_greater}};
  for (const auto& [name, outcomes] : k_relations) {
    if (decoder.take(name)) {
      return outcomes;
    }
    if (decoder.take(std::string(name) + "u")) {
      return outcomes | k_unordered;
    }
  }
  Decoder::expect(false);
  return 0;
}

template <class T>
void compare(Warp& warp, const Instruction& instruction) {
  const Source<T> a(warp, instruction.operands[1]);
  const Source<T> b(warp, instruction.operands[2]);
  const u32 relation = instruction.options[0];
  Lanes holds = 0;
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    const u32 outcome = a[lane] < b[lane]    ? k_less
                        : a[lane] > b[lane]  ? k_greater
                        : a[lane] == b[lane] ? k_equal
                                             : k_unordered;
    holds |= ((outcome & relation) != 0 ? 1U : 0U) << lane;
  }
  warp.set_predicate(instruction.operands[0], holds);
}

class Comparison {
 public:
  Comparison(Decoder& decoder, Type type) : m_decoder(decoder), m_type(type) {}

  // For one element, or with `negates` its opposite, combined with the fourth operand if any.
  void emit(Operand result, u32 element, bool negates = false) {
    const bool is_narrow = !m_type.is_whole() && m_type.bits == 16;
    const Type compared = is_narrow ? ptx::k_f32 : m_type;
    const auto source = [&](std::size_t index) {
      Operand value = m_decoder.operand(index, m_type);
      value = is_narrow ? widen_element(m_decoder, value, m_type, element) : value;
      const Handler flush_half = lanewise([](float a) { return std::fabs(a) < 0x1p-14F ? 0 : a; });
      return m_flushes ? m_decoder.compute(is_narrow ? flush_half : flush_handler(compared),
                                           compared, {value})
                       : value;
    };
    const auto choose = []<class T>(T) -> Handler { return compare<T>; };
    const Operand plain = m_logic.empty() ? result : m_decoder.temporary(k_pred);
    m_decoder
        .emit(compared.is_whole() ? for_integer(compared, choose) : for_real(compared, choose),
              {plain, source(1), source(2)})
        .options = {negates ? ~m_relation : m_relation};
    if (!m_logic.empty()) {
      m_decoder.emit(logic_handler(m_logic, k_pred), {result, plain, m_decoder.operand(3, k_pred)});
    }
  }

 private:
  Decoder& m_decoder;
  Type m_type;
  u32 m_relation = take_relation(m_decoder);
  std::string_view m_logic = m_decoder.take_any({"and", "or", "xor"});
  bool m_flushes = m_decoder.take("ftz");
};

void decode_setp(Decoder& decoder) {
  const Type type = decoder.take_type();
  Comparison comparison(decoder, type);
  const Term& results = decoder.term(0);
  if (!results.is_list()) {
    comparison.emit(decoder.operand(results, k_pred), 0);
    return;
  }
  // Either result may also be the fourth operand.
  const Operand first = decoder.temporary(k_pred);
  comparison.emit(first, 0);
  comparison.emit(decoder.operand(results.items.at(1), k_pred), type.count - 1, type.count == 1);
  decoder.emit(copy_handler(k_pred), {decoder.operand(results.items[0], k_pred), first});
}

void decode_set(Decoder& decoder) {
  const Type to = decoder.take_type();
  const Type from = decoder.take_type();
  Comparison comparison(decoder, from);
  const u64 truth = to.is_whole()      ? ~u64{0}
                    : to == ptx::k_f32 ? std::bit_cast<u32>(1.0F)
                                       : FloatFormat::of(to.kind).encode(1, Rounding::nearest_even);
  const auto value_of = [&](u32 element) {
    const Operand holds = decoder.temporary(k_pred);
    comparison.emit(holds, element);
    return decoder.compute(select_handler(to), to,
                           {decoder.constant(truth, to), decoder.constant(0, to), holds});
  };
  if (from.count == 2) {
    decoder.emit(pack_halves_handler(), {decoder.operand(0, to), value_of(0), value_of(1)});
  } else {
    decoder.emit(copy_handler(to), {decoder.operand(0, to), value_of(0)});
  }
}

}  // namespace

Handler select_handler(Type type) {
  return for_slot(type, []<class T>(T) {
    return lanewise([](T a, T b, bool takes_first) { return takes_first ? a : b; });
  });
}

bool decode_comparison(Decoder& decoder) {
  if (decoder.name() == "setp") {
    decode_setp(decoder);
  } else if (decoder.name() == "set") {
    decode_set(decoder);
  } else if (decoder.name() == "selp") {
    const Type type = decoder.take_type();
    decoder.emit_plain(select_handler(type), {type, type, type, k_pred});
  } else {
    return false;
  }
  return true;
}

}  // namespace simulator
