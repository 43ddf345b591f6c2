// atom and red.
#include <algorithm>

#include "tests/simulator/instructions/float_modifiers.hpp"
#include "tests/simulator/instructions/memory.hpp"

namespace simulator {
namespace {

// All values have the type's width, and zeros above it.
using Update = u64(u64 old, u64 b, u64 c);

template <class T>
u64 add_reals(u64 old, u64 b, u64 /*c*/) {
  const auto real = [](u64 bits) { return std::bit_cast<T>(static_cast<SlotOf<T>>(bits)); };
  return to_slot(real(old) + real(b));
}

u64 add_flushing(u64 old, u64 b, u64 c) {
  const auto flush = [](u64 bits) { return (bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits; };
  return flush(add_reals<float>(flush(old), flush(b), c));
}

template <Kind kind>
u64 add_halves(u64 old, u64 b, u64 /*c*/) {
  const FloatFormat format = FloatFormat::of(kind);
  u64 sums = 0;
  for (const u32 shift : {0, 16}) {
    const double sum = add_rounding_to_odd(format.decode(old >> shift & 0xffff),
                                           format.decode(b >> shift & 0xffff));
    sums |= format.encode(sum, Rounding::nearest_even) << shift;
  }
  return sums;
}

Update* addition_for(Decoder& decoder, Type type, ptx::Space space) {
  if (type.is_whole()) {
    return [](u64 old, u64 b, u64) { return old + b; };
  }
  if (type.bits == 16) {
    decoder.take("noftz");
    return type.kind == Kind::real ? add_halves<Kind::real> : add_halves<Kind::bfloat>;
  }
  return type.bits == 64               ? add_reals<double>
         : space == ptx::Space::shared ? add_reals<float>
                                       : add_flushing;
}

template <class T>
Update* extremum_for(bool is_least) {
  if (is_least) {
    return [](u64 old, u64 b, u64) -> u64 { return std::min<T>(old, b); };
  }
  return [](u64 old, u64 b, u64) -> u64 { return std::max<T>(old, b); };
}

Update* take_update(Decoder& decoder, Type type, ptx::Space space) {
  if (decoder.take("add")) {
    return addition_for(decoder, type, space);
  }
  Decoder::expect(type.is_whole());
  if (const std::string_view name = decoder.take_any({"min", "max"}); !name.empty()) {
    return (!type.is_signed() ? extremum_for<u64>
            : type.bits == 32 ? extremum_for<i32>
                              : extremum_for<i64>)(name == "min");
  }
  static constexpr std::pair<std::string_view, Update*> k_updates[] = {
      {"and", [](u64 old, u64 b, u64) { return old & b; }},
      {"or", [](u64 old, u64 b, u64) { return old | b; }},
      {"xor", [](u64 old, u64 b, u64) { return old ^ b; }},
      {"exch", [](u64, u64 b, u64) { return b; }},
      {"cas", [](u64 old, u64 b, u64 c) { return old == b ? c : old; }},
      {"inc", [](u64 old, u64 b, u64) { return old >= b ? 0 : old + 1; }},
      {"dec", [](u64 old, u64 b, u64) { return old == 0 || old > b ? b : old - 1; }}};
  for (const auto& [name, update] : k_updates) {
    if (decoder.take(name)) {
      return update;
    }
  }
  return nullptr;
}

// The operands are the address, the result and two values. The options are the size, and whether
// the old value matters.
void update_atomically(Warp& warp, const Instruction& instruction) {
  const u32 size = instruction.options[0];
  const u64 mask = ~u64{0} >> (64 - 8 * size);
  const Places places(warp, instruction.space, addresses_of(warp, instruction), size,
                      Access::atomic);
  if (instruction.options[1] != 0) {
    places.require_initialised();
  }
  const Row<u64> b = warp.get_any(instruction.operands[2]);
  const Row<u64> c = warp.get_any(instruction.operands[3]);
  Row<u64> old{};
  bool has_changed = false;
  for_each_lane(warp.active, [&](u32 lane) {
    places.note_access(lane, Access::atomic, true);
    std::memcpy(&old[lane], places[lane], size);
    const u64 updated =
        instruction.function_as<Update>()(old[lane], b[lane] & mask, c[lane] & mask) & mask;
    std::memcpy(places[lane], &updated, size);
    has_changed |= updated != old[lane];
  });
  warp.set_any(instruction.operands[1], old);
  warp.grid.has_progressed |= has_changed;
  if (!has_changed) {  // It may be waiting for a lock.
    warp.yield(warp.index() + 1);
  }
}

}  // namespace

bool decode_atomic(Decoder& decoder) {
  const bool has_result = decoder.name() == "atom";
  if (!has_result && decoder.name() != "red") {
    return false;
  }
  const std::size_t last = decoder.count() - (decoder.take("L2::cache_hint") ? 2 : 1);
  take_memory_modifiers(decoder);
  const ptx::Space space = decoder.take_space();
  const Type type = decoder.take_type();
  const bool only_replaces = decoder.has("exch");
  Update* update = take_update(decoder, type, space);
  Decoder::expect(update != nullptr);
  Instruction& instruction =
      decoder.emit_access(update_atomically, space, decoder.term(has_result ? 1 : 0));
  instruction.operands[1] = has_result ? decoder.operand(0, type) : decoder.temporary(type);
  instruction.operands[2] = decoder.operand(has_result ? 2 : 1, type);
  instruction.operands[3] = decoder.operand(last, type);
  instruction.options = {type.size(), !only_replaces};
  instruction.set_function(update);
  note_access_size(decoder, space, type.size());
  return true;
}

}  // namespace simulator
