#include "tests/simulator/instructions/float_modifiers.hpp"

#include <cfenv>
#include <limits>

namespace simulator {

std::optional<Rounding> take_rounding(Decoder& decoder, bool to_whole) {
  constexpr std::array k_names{"rn", "rz", "rm", "rp", "rna"};
  for (std::size_t index = 0; index < k_names.size(); ++index) {
    if (decoder.take(std::string(k_names[index]) + (to_whole ? "i" : ""))) {
      return static_cast<Rounding>(index);
    }
  }
  return std::nullopt;
}

void emit_host_rounding(Decoder& decoder, Rounding rounding) {
  constexpr std::array<u32, 4> k_modes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  Decoder::expect(rounding != Rounding::nearest_away);
  const Handler handler = [](Warp&, const Instruction& instruction) {
    std::fesetround(static_cast<int>(instruction.options[0]));
  };
  decoder.emit(handler).options = {k_modes[static_cast<u8>(rounding)]};
}

Handler flush_handler(Type type) {
  return for_real(type, []<class T>(T) {
    return lanewise([](T a) {
      return std::fabs(a) < std::numeric_limits<T>::min() ? std::copysign(T{0}, a) : a;
    });
  });
}

Handler saturate_handler(Type type) {
  return for_real(type, []<class T>(T) {
    return lanewise([](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
  });
}

}  // namespace simulator
