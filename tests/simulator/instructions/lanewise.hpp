// Makes a handler from a function of one lane's values, in a loop that the compiler can vectorise.
#pragma once

#include <cmath>
#include <type_traits>

#include "tests/simulator/core/warp.hpp"
#include "tests/simulator/instructions/decoder.hpp"

namespace simulator {

template <class T>
using SlotOf = std::conditional_t<sizeof(T) == 8, u64, u32>;

// A source operand. bool stands for a predicate.
template <class T>
struct Source {
  Source(const Warp& warp, Operand operand) : slots(warp.slots<SlotOf<T>>(operand)) {}

  T operator[](u32 lane) const {
    if constexpr (std::is_floating_point_v<T>) {
      return std::bit_cast<T>(slots[lane]);
    } else {
      return static_cast<T>(slots[lane]);
    }
  }

  const SlotOf<T>* slots;
};

template <>
struct Source<bool> {
  Source(const Warp& warp, Operand operand) : lanes(warp.predicate(operand)) {}

  bool operator[](u32 lane) const { return has_lane(lanes, lane); }

  Lanes lanes;
};

// A GPU gives this one NaN, whose bits overflow where code rounds by adding to them.
constexpr u32 k_canonical_nan = 0x7fffffff;

template <class T>
SlotOf<T> to_slot(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? k_canonical_nan : std::bit_cast<u32>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<u64>(value);
  } else {
    return static_cast<SlotOf<T>>(value);
  }
}

template <class Function, class Result, class... Values, std::size_t... Index>
void apply_to_lanes(Warp& warp, const Instruction& instruction, std::index_sequence<Index...>) {
  [&](const Source<Values>... sources) {
    if constexpr (std::is_same_v<Result, bool>) {
      Lanes results = 0;
      for (u32 lane = 0; lane < k_warp_size; ++lane) {
        results |= Lanes{Function{}(sources[lane]...)} << lane;
      }
      warp.set_predicate(instruction.operands[0], results);
    } else {
      Row<SlotOf<Result>> results;
      for (u32 lane = 0; lane < k_warp_size; ++lane) {
        results[lane] = to_slot(Function{}(sources[lane]...));
      }
      warp.set(instruction.operands[0], results);
    }
  }(Source<Values>(warp, instruction.operands[Index + 1])...);
}

template <class Function, class Result, class... Values>
Handler handler_for(Result (Function::*)(Values...) const) {
  return [](Warp& warp, const Instruction& instruction) {
    apply_to_lanes<Function, Result, Values...>(warp, instruction,
                                                std::index_sequence_for<Values...>());
  };
}

// The function also sees the stale values of inactive lanes, so it must not trap on any.
template <class Function>
Handler lanewise(Function /*captures_nothing*/) {
  return handler_for<Function>(&Function::operator());
}

// Calls choose(T{}) for the C++ type of an integer of 16 bits or more.
template <class Choose>
Handler for_integer(Type type, const Choose& choose) {
  Decoder::expect(type.is_whole() && type.bits >= 16);
  if (type.is_signed()) {
    return type.bits == 16 ? choose(i16{}) : type.bits == 32 ? choose(i32{}) : choose(i64{});
  }
  return type.bits == 16 ? choose(u16{}) : type.bits == 32 ? choose(u32{}) : choose(u64{});
}

// For operations whose low bits depend on neither the sign nor the higher bits.
template <class Choose>
Handler for_slot(Type type, const Choose& choose) {
  return type.size() == 8 ? choose(u64{}) : choose(u32{});
}

template <class Choose>
Handler for_real(Type type, const Choose& choose) {
  return type == ptx::k_f64 ? choose(double{}) : choose(float{});
}

// Handlers that several families build on.
Handler copy_handler(Type type);
Handler select_handler(Type type);
// For "and", "or" and "xor".
Handler logic_handler(std::string_view name, Type type);
// Of two words, the first's low half and then the second's.
Handler pack_halves_handler();

}  // namespace simulator
