// printf and assert. The option is the call's number.
#include <cstdio>

#include "tests/simulator/instructions/memory.hpp"

namespace simulator {
namespace {

// Reads for one thread, with all checks of addresses.
class ThreadReader {
 public:
  ThreadReader(Warp& warp, u32 lane, const Instruction& instruction)
      : m_warp(warp), m_lane(lane), m_call(warp.grid.program.calls[instruction.options[0]]) {
    warp.active = 1U << lane;
  }

  template <class T>
  T argument(std::size_t index) const {
    return load<T>(m_warp.local_memory(m_lane) + m_call.parameters.at(index).begin);
  }

  template <class T>
  T take(u64& address) const {
    Row<u64> addresses;
    addresses.fill(round_up(address, sizeof(T)));
    address = addresses[0] + sizeof(T);
    return load<T>(Places(m_warp, ptx::Space::generic, addresses, sizeof(T), Access::read)[m_lane]);
  }

  std::string text(u64 address) const {
    std::string read;
    for (char next = take<char>(address); next != '\0'; next = take<char>(address)) {
      read += next;
    }
    return read;
  }

 private:
  Warp& m_warp;
  u32 m_lane;
  const Signature& m_call;
};

void print_value(const ThreadReader& reader, const std::string& directive, u64& values) {
  const char kind = directive.back();
  if (kind == '%') {
    std::putchar('%');
  } else if (kind == 's') {
    std::printf(directive.c_str(), reader.text(reader.take<u64>(values)).c_str());
  } else if (std::strchr("aAeEfFgG", kind) != nullptr) {
    std::printf(directive.c_str(), reader.take<double>(values));
  } else if (directive.find_first_of("lzp") != directive.npos) {
    std::printf(directive.c_str(), reader.take<u64>(values));
  } else {
    std::printf(directive.c_str(), reader.take<u32>(values));
  }
}

void print_formatted(Warp& warp, const Instruction& instruction) {
  for_each_lane(warp.active, [&](u32 lane) {
    const ThreadReader reader(warp, lane, instruction);
    const std::string format = reader.text(reader.argument<u64>(0));
    u64 values = reader.argument<u64>(1);
    for (std::size_t at = 0; at < format.size(); ++at) {
      const std::size_t end = format.find_first_not_of("0123456789+-#. hlz", at + 1);
      if (format[at] != '%' || end == format.npos ||
          std::strchr("%cdiouxXpsaAeEfFgG", format[end]) == nullptr) {
        std::putchar(format[at]);
      } else {
        print_value(reader, format.substr(at, end + 1 - at), values);
        at = end;
      }
    }
  });
  std::fflush(stdout);
}

void fail_assertion(Warp& warp, const Instruction& instruction) {
  const ThreadReader reader(warp, std::countr_zero(warp.active), instruction);
  fail(CUDA_ERROR_ASSERT, "{}:{}: assertion `{}` failed", reader.text(reader.argument<u64>(1)),
       reader.argument<u32>(2), reader.text(reader.argument<u64>(0)));
}

}  // namespace

bool decode_built_in_call(Decoder& decoder, std::string_view name, u32 call) {
  const Handler handler = name == "vprintf"        ? print_formatted
                          : name == "__assertfail" ? fail_assertion
                                                   : nullptr;
  if (handler != nullptr) {
    decoder.emit(handler).options = {call};
  }
  return handler != nullptr;
}

}  // namespace simulator
