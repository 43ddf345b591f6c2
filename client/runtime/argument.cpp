#include "client/runtime/argument.hpp"

namespace opkiln::client {

Argument::Value to_value(const Constant& constant) {
  return std::visit(
      []<class T>(T value) -> Argument::Value {
        if constexpr (std::is_same_v<T, std::int64_t> || std::is_same_v<T, std::uint64_t>) {
          return Integer{static_cast<long double>(value)};
        } else {
          return value;
        }
      },
      constant);
}

std::string dtype_name(DType dtype) {
  constexpr std::array k_families{"int", "uint", "float", "handle", "bfloat", "complex"};
  const std::string lanes = dtype.lanes == 1 ? "" : fmt::format("x{}", dtype.lanes);
  if (dtype.code == DType::k_bool) {
    return "bool" + lanes;
  }
  for (const auto& [small, name] : {std::pair(k_float8_e4m3, "float8_e4m3fn"),
                                    {k_float8_e5m2, "float8_e5m2"},
                                    {k_float8_e8m0, "float8_e8m0fnu"}}) {
    if (dtype.code == small.code) {
      return name + lanes;
    }
  }
  if (dtype.code < k_families.size()) {
    return fmt::format("{}{}{}", k_families[dtype.code], dtype.bits, lanes);
  }
  return fmt::format("DLPack type {} of {} bits{}", dtype.code, dtype.bits, lanes);
}

std::string device_name(Device device) {
  if (device.type == Device::k_cpu) {
    return "cpu";
  }
  return device.is_cuda() ? fmt::format("cuda:{}", device.index)
                          : fmt::format("DLPack device type {}", device.type);
}

}  // namespace opkiln::client
