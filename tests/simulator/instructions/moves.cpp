// mov, and the instructions that turn one kind of address into another.
#include "tests/simulator/core/grid.hpp"
#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

// The operands are the whole and then its parts, whose count and width are the options.
void pack_parts(Warp& warp, const Instruction& instruction) {
  const u32 bits = instruction.options[1];
  Row<u64> whole{};
  for (u32 part = 0; part < instruction.options[0]; ++part) {
    const u32* values = warp.slots<u32>(instruction.operands[part + 1]);
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      whole[lane] |= u64{values[lane] & ~0U >> (32 - bits)} << part * bits;
    }
  }
  warp.set_any(instruction.operands[0], whole);
}

void unpack_parts(Warp& warp, const Instruction& instruction) {
  const Row<u64> whole = warp.get_any(instruction.operands[0]);
  for (u32 part = 0; part < instruction.options[0]; ++part) {
    Row<u32> values;
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      values[lane] = whole[lane] >> part * instruction.options[1];
    }
    warp.set(instruction.operands[part + 1], values);
  }
}

void decode_mov(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Term& to = decoder.term(0);
  const Term& from = decoder.term(1);
  if (!to.is_list() && !from.is_list()) {
    if (!decode_special_register(decoder, decoder.operand(to, type), from.name)) {
      decoder.emit_plain(copy_handler(type), {type, type});
    }
    return;
  }
  const std::vector<Term>& parts = (to.is_list() ? to : from).items;
  Decoder::expect(parts.size() == 2 || parts.size() == 4);
  const Type part_type{Kind::bits, static_cast<u8>(type.bits / parts.size())};
  Instruction& instruction = decoder.emit(to.is_list() ? unpack_parts : pack_parts,
                                          {decoder.operand(to.is_list() ? from : to, type)});
  instruction.options = {static_cast<u32>(parts.size()), part_type.bits};
  for (std::size_t index = 0; index < parts.size(); ++index) {
    instruction.operands[index + 1] = decoder.operand(parts[index], part_type);
  }
}

// A kernel's parameters have their generic addresses from the start.
u64 window_of(ptx::Space space) {
  return space == ptx::Space::shared  ? k_shared_window
         : space == ptx::Space::local ? k_local_window
                                      : 0;
}

void decode_cvta(Decoder& decoder) {
  const bool is_from_generic = decoder.take("to");
  const u64 window = window_of(decoder.take_space());
  const Type type = decoder.take_type();
  Decoder::expect(type.bits == 64);
  decoder.emit(lanewise([](u64 address, u64 shift) { return address + shift; }),
               {decoder.operand(0, type), decoder.operand(1, type),
                decoder.constant(is_from_generic ? -window : window, type)});
}

void decode_isspacep(Decoder& decoder) {
  const ptx::Space space = decoder.take_space();
  const u64 window = space == ptx::Space::param ? k_param_window : window_of(space);
  decoder.emit(lanewise([](u64 address, u64 start) { return address - start < k_window_size; }),
               {decoder.operand(0, ptx::k_pred), decoder.operand(1, ptx::k_u64),
                decoder.constant(window, ptx::k_u64)});
}

void decode_mapa(Decoder& decoder) {
  decoder.take("shared::cluster");
  const Type type = decoder.take_type();
  const Handler handler = for_slot(type, []<class T>(T) {
    return lanewise([](T address, u32 rank) {
      return (address & ~(T{0xff} << k_shared_address_bits)) | (rank + 1) << k_shared_address_bits;
    });
  });
  decoder.emit_plain(handler, {type, type, ptx::k_u32});
}

}  // namespace

Handler copy_handler(Type type) {
  if (type == ptx::k_pred) {
    return [](Warp& warp, const Instruction& instruction) {
      warp.set_predicate(instruction.operands[0], warp.predicate(instruction.operands[1]));
    };
  }
  return for_slot(type, []<class T>(T) { return lanewise([](T a) { return a; }); });
}

Handler pack_halves_handler() {
  return lanewise([](u32 low, u32 high) { return (low & 0xffff) | high << 16; });
}

bool decode_move(Decoder& decoder) {
  const std::string_view name = decoder.name();
  auto* decode = name == "mov"        ? decode_mov
                 : name == "cvta"     ? decode_cvta
                 : name == "isspacep" ? decode_isspacep
                 : name == "mapa"     ? decode_mapa
                                      : nullptr;
  if (decode != nullptr) {
    decode(decoder);
  }
  return decode != nullptr;
}

}  // namespace simulator
