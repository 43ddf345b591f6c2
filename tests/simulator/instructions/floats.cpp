// Arithmetic on f32 and f64. An approximate instruction gives the host's result, which is closer.
#include <limits>

#include "tests/simulator/instructions/float_modifiers.hpp"

namespace simulator {
namespace {

template <class T>
Handler unary_float_handler(std::string_view name) {
  return name == "neg"     ? lanewise([](T a) { return -a; })
         : name == "abs"   ? lanewise([](T a) { return std::fabs(a); })
         : name == "rcp"   ? lanewise([](T a) { return 1 / a; })
         : name == "sqrt"  ? lanewise([](T a) { return std::sqrt(a); })
         : name == "rsqrt" ? lanewise([](T a) { return static_cast<T>(1 / std::sqrt(double{a})); })
                           : nullptr;
}

Handler transcendental_handler(std::string_view name) {
  return name == "ex2"    ? lanewise([](float a) { return std::exp2(a); })
         : name == "lg2"  ? lanewise([](float a) { return std::log2(a); })
         : name == "sin"  ? lanewise([](float a) { return std::sin(a); })
         : name == "cos"  ? lanewise([](float a) { return std::cos(a); })
         : name == "tanh" ? lanewise([](float a) { return std::tanh(a); })
                          : nullptr;
}

template <class T>
Handler extremum_handler(std::string_view name, bool keeps_nan) {
  if (keeps_nan) {
    return name == "min" ? lanewise([](T a, T b) {
      return std::isnan(a) || std::isnan(b) ? a + b : least_of(a, b);
    })
                         : lanewise([](T a, T b) {
                             return std::isnan(a) || std::isnan(b) ? a + b : greatest_of(a, b);
                           });
  }
  return name == "min" ? lanewise([](T a, T b) { return least_of(a, b); })
                       : lanewise([](T a, T b) { return greatest_of(a, b); });
}

template <class T>
Handler binary_float_handler(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "min" || name == "max") {
    return extremum_handler<T>(name, decoder.take("NaN"));
  }
  if (name == "div" && decoder.take("approx")) {
    // It multiplies by a reciprocal, which is zero where it would be subnormal.
    return lanewise([](T a, T b) { return std::fabs(b) > 0x1p126 ? a * (0 / b) : a / b; });
  }
  if (name == "div") {
    decoder.take("full");
    return lanewise([](T a, T b) { return a / b; });
  }
  return name == "add"        ? lanewise([](T a, T b) { return a + b; })
         : name == "sub"      ? lanewise([](T a, T b) { return a - b; })
         : name == "mul"      ? lanewise([](T a, T b) { return a * b; })
         : name == "copysign" ? lanewise([](T a, T b) { return std::copysign(b, a); })
                              : nullptr;
}

template <class T>
Handler float_handler(Decoder& decoder, bool is_approximate) {
  const std::string_view name = decoder.name();
  if (decoder.count() == 2) {
    const Handler handler = unary_float_handler<T>(name);
    return handler == nullptr && is_approximate && sizeof(T) == 4 ? transcendental_handler(name)
                                                                  : handler;
  }
  if (decoder.count() == 3) {
    return binary_float_handler<T>(decoder);
  }
  return decoder.count() == 4 && (name == "fma" || name == "mad")
             ? lanewise([](T a, T b, T c) { return std::fma(a, b, c); })
             : nullptr;
}

template <class T>
Handler class_test_handler(Decoder& decoder) {
  return decoder.take("finite")       ? lanewise([](T a) { return std::isfinite(a); })
         : decoder.take("infinite")   ? lanewise([](T a) { return std::isinf(a); })
         : decoder.take("number")     ? lanewise([](T a) { return !std::isnan(a); })
         : decoder.take("notanumber") ? lanewise([](T a) { return std::isnan(a); })
         : decoder.take("normal")     ? lanewise([](T a) { return std::isnormal(a) || a == 0; })
         : decoder.take("subnormal")
             ? lanewise([](T a) { return std::fpclassify(a) == FP_SUBNORMAL; })
             : nullptr;
}

}  // namespace

bool decode_float(Decoder& decoder, Type type) {
  if (decoder.name() == "testp") {
    decoder.emit_plain(for_real(type, [&]<class T>(T) { return class_test_handler<T>(decoder); }),
                       {ptx::k_pred, type});
    return true;
  }
  const Rounding rounding = take_rounding(decoder).value_or(Rounding::nearest_even);
  const bool flushes = decoder.take("ftz");
  const bool is_approximate = decoder.count() == 2 && decoder.take("approx");
  const Handler handler =
      for_real(type, [&]<class T>(T) { return float_handler<T>(decoder, is_approximate); });
  Decoder::expect(handler != nullptr);
  std::array<Operand, 4> operands{decoder.operand(0, type)};
  for (std::size_t index = 1; index < decoder.count(); ++index) {
    const Operand source = decoder.operand(index, type);
    operands[index] = flushes ? decoder.compute(flush_handler(type), type, {source}) : source;
  }
  const Operand result = operands[0];
  if (rounding != Rounding::nearest_even) {
    emit_host_rounding(decoder, rounding);
  }
  decoder.emit(handler, {result, operands[1], operands[2], operands[3]});
  if (rounding != Rounding::nearest_even) {
    emit_host_rounding(decoder, Rounding::nearest_even);
  }
  if (flushes) {
    decoder.emit(flush_handler(type), {result, result});
  }
  if (flushes && is_approximate && type == ptx::k_f64) {  // These give only the upper word.
    decoder.emit(logic_handler("and", type),
                 {result, result, decoder.constant(~u64{0} << 32, ptx::k_u64)});
  }
  if (decoder.take("sat")) {
    decoder.emit(saturate_handler(type), {result, result});
  }
  return true;
}

}  // namespace simulator
