// What the threads of a warp do together. The operands are a value and a predicate to write, the
// value to hand over, the mask of members, and up to two more.
#include <algorithm>

#include "tests/simulator/core/grid.hpp"
#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

using ptx::k_pred;
using ptx::k_u32;

using Finish = void(Warp&, const Instruction&);

void hand_over(Warp& warp, const Instruction& instruction) {
  const Operand given = instruction.operands[2];
  Row<u64> values;
  if (given.slot_size == 0) {
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      values[lane] = has_lane(warp.predicate(given), lane) ? 1 : 0;
    }
  } else {
    values = warp.get_any(given);
  }
  const u32* members = warp.slots<u32>(instruction.operands[3]);
  if (warp.active == k_all_lanes) {
    warp.exchange.values = values;
    std::copy_n(members, k_warp_size, warp.exchange.members.begin());
  } else {
    for_each_lane(warp.active, [&](u32 lane) {
      warp.exchange.values[lane] = values[lane];
      warp.exchange.members[lane] = members[lane];
    });
  }
  exchange_in_warp(warp, instruction);
}

enum class Shuffle : u8 { up, down, butterfly, index };

// A thread that reads one which takes no part gets an undefined value.
template <Shuffle mode>
void finish_shuffle(Warp& warp, const Instruction& instruction) {
  const Source<i32> distances(warp, instruction.operands[4]);
  const Source<i32> limits(warp, instruction.operands[5]);
  Row<u32> results;
  Lanes in_range = 0;
  for (i32 lane = 0; lane < i32{k_warp_size}; ++lane) {
    const i32 b = distances[lane] & 31;
    const i32 segment = limits[lane] >> 8 & 31;
    const i32 bound = (lane & segment) | (limits[lane] & 31 & ~segment);
    const i32 wanted = mode == Shuffle::up          ? lane - b
                       : mode == Shuffle::down      ? lane + b
                       : mode == Shuffle::butterfly ? lane ^ b
                                                    : (lane & segment) | (b & ~segment);
    const bool is_valid = mode == Shuffle::up ? wanted >= bound : wanted <= bound;
    const u32 from = is_valid ? wanted : lane;
    const bool takes_part = has_lane(warp.exchange.members[lane] & warp.alive, from);
    results[lane] = takes_part ? warp.exchange.values[from] : k_poison;
    in_range |= (is_valid ? 1U : 0U) << lane;
  }
  warp.set(instruction.operands[0], results);
  warp.set_predicate(instruction.operands[1], in_range);
}

// `Summarise` gets a lane's members, all values and its own, and gives both results.
template <class Summarise>
void finish_with(Warp& warp, const Instruction& instruction) {
  Row<u32> results{};
  Lanes truths = 0;
  for_each_lane(warp.active, [&](u32 lane) {
    const Row<u64>& values = warp.exchange.values;
    const auto [result, truth] =
        Summarise{}(warp.exchange.members[lane] & warp.alive, values, values[lane]);
    results[lane] = result;
    truths |= (truth ? 1U : 0U) << lane;
  });
  warp.set(instruction.operands[0], results);
  warp.set_predicate(instruction.operands[1], truths);
}

// `Judge` gets the members, those whose value is 1, and those whose value is the lane's own.
template <class Judge>
Finish* judged_by(Judge /*captures_nothing*/) {
  return finish_with<decltype([](Lanes members, const Row<u64>& values, u64 own) {
    Lanes ones = 0;
    Lanes alike = 0;
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      ones |= (values[lane] == 1 ? 1U : 0U) << lane;
      alike |= (values[lane] == own ? 1U : 0U) << lane;
    }
    return Judge{}(members, ones & members, alike & members);
  })>;
}

template <class T, class Combine>
Finish* reduced_by() {
  return finish_with<decltype([](Lanes members, const Row<u64>& values, u64 /*own*/) {
    auto total = static_cast<T>(values[std::countr_zero(members)]);
    for_each_lane(members & (members - 1),
                  [&](u32 lane) { total = Combine{}(total, static_cast<T>(values[lane])); });
    return std::pair(static_cast<u32>(total), false);
  })>;
}

Finish* take_vote(Decoder& decoder) {
  using Verdict = std::pair<u32, bool>;
  const std::string_view mode = decoder.take_any({"ballot", "any", "all", "uni"});
  if (decoder.name() == "match" && mode == "any") {
    return judged_by([](Lanes, Lanes, Lanes alike) { return Verdict(alike, false); });
  }
  if (decoder.name() == "match" || mode == "uni") {
    return judged_by([](Lanes members, Lanes, Lanes alike) {
      return Verdict(alike == members ? members : 0, alike == members);
    });
  }
  return mode == "all"
             ? judged_by(
                   [](Lanes members, Lanes ones, Lanes) { return Verdict(0, ones == members); })
             : judged_by([](Lanes, Lanes ones, Lanes) { return Verdict(ones, ones != 0); });
}

Finish* take_reduction(Decoder& decoder, Type type) {
  using Least = decltype([](auto a, auto b) { return std::min(a, b); });
  using Greatest = decltype([](auto a, auto b) { return std::max(a, b); });
  Decoder::expect(type.is_whole());
  return decoder.take("add")   ? reduced_by<u32, std::plus<>>()
         : decoder.take("and") ? reduced_by<u32, std::bit_and<>>()
         : decoder.take("or")  ? reduced_by<u32, std::bit_or<>>()
         : decoder.take("xor") ? reduced_by<u32, std::bit_xor<>>()
         : decoder.take("min")
             ? (type.is_signed() ? reduced_by<i32, Least>() : reduced_by<u32, Least>())
         : decoder.take("max")
             ? (type.is_signed() ? reduced_by<i32, Greatest>() : reduced_by<u32, Greatest>())
             : nullptr;
}

Finish* take_shuffle(Decoder& decoder) {
  return decoder.take("up")     ? finish_shuffle<Shuffle::up>
         : decoder.take("down") ? finish_shuffle<Shuffle::down>
         : decoder.take("bfly") ? finish_shuffle<Shuffle::butterfly>
         : decoder.take("idx")  ? finish_shuffle<Shuffle::index>
                                : nullptr;
}

void decode_exchange(Decoder& decoder) {
  const std::string_view name = decoder.name();
  const Type type = decoder.take_type();
  Finish* finish = name == "shfl"    ? take_shuffle(decoder)
                   : name == "redux" ? take_reduction(decoder, type)
                                     : take_vote(decoder);
  Decoder::expect(finish != nullptr && decoder.take("sync"));
  const Term& results = decoder.term(0);
  Instruction& instruction =
      decoder.emit(hand_over, {decoder.temporary(k_u32), decoder.temporary(k_pred),
                               decoder.operand(1, name == "vote" ? k_pred : type),
                               decoder.operand(decoder.count() - 1, k_u32)});
  instruction.set_function(finish);
  if (results.is_list()) {
    instruction.operands[0] = decoder.operand(results.items.at(0), k_u32);
    instruction.operands[1] = decoder.operand(results.items.at(1), k_pred);
  } else {
    instruction.operands[type == k_pred ? 1 : 0] =
        decoder.operand(results, type == k_pred ? k_pred : k_u32);
  }
  if (name == "shfl") {
    instruction.operands[4] = decoder.operand(2, k_u32);
    instruction.operands[5] = decoder.operand(3, k_u32);
  }
}

void finish_warp_barrier(Warp& warp, const Instruction& /*instruction*/) {
  for (Lanes rest = warp.active; rest != 0;) {
    const Lanes members = warp.exchange.members[std::countr_zero(rest)] & warp.alive;
    if (members == warp.alive) {
      warp.clock.synchronise_warp();
    } else {
      warp.clock.synchronise_lanes(members);
    }
    rest &= ~members;
  }
}

}  // namespace

bool decode_warp(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "shfl" || name == "vote" || name == "match" || name == "redux") {
    decode_exchange(decoder);
  } else if (name == "bar" && decoder.take("warp") && decoder.take("sync")) {
    const Operand members = decoder.operand(0, k_u32);
    decoder.emit(hand_over, {{}, {}, members, members}).set_function(finish_warp_barrier);
  } else if (name == "activemask") {
    const Handler handler = [](Warp& warp, const Instruction& instruction) {
      Row<u32> masks;
      masks.fill(warp.active);
      warp.set(instruction.operands[0], masks);
    };
    decoder.emit_plain(handler, {decoder.take_type()});
  } else {
    return false;
  }
  return true;
}

}  // namespace simulator
