// What the scanner learns about an op's functions and kernels, and what calls are checked against.
#pragma once

#include <opkiln/op.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace opkiln::client {

enum class ParamKind {
  scalar,       // bool, an integer, an enum, float or double
  pointer,      // T*; dtype.bits is 0 for void*, which takes any dtype
  tensor,       // opkiln::Tensor, by pointer or reference
  tensor_list,  // opkiln::TensorList, by pointer or reference
  context,      // const opkiln::Context&, which the client supplies
  opaque,       // any other kernel parameter: only Context::launch can pass it
};

// monostate is a null pointer.
using Constant = std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double>;

struct Param {
  std::string name;  // Empty if the source gives none.
  std::string type;  // As C++ spells it.
  ParamKind kind = ParamKind::scalar;
  DType dtype{};
  bool writable = false;   // Points or refers to non-const.
  bool nullable = false;   // A pointer, not a reference.
  std::uint32_t size = 0;  // Of the argument itself: 8 for pointers and references.
  std::optional<Constant> default_value;
};

enum class FunctionKind { host, kernel, kernel_template };

struct Function {
  std::string name;  // With its namespaces; an instantiation also has its template arguments.
  FunctionKind kind = FunctionKind::host;
  std::string symbol;  // What to look up in the library or the device image.
  std::string doc;
  std::vector<Param> params;    // Empty for a kernel_template.
  std::optional<DType> result;  // Nothing for void.
};

// The type of a host Function's symbol. arguments[i] points at the value of params[i], just as in
// cuLaunchKernel; a reference is passed as a pointer. `result` has room for 8 bytes. Returns null,
// or the text of a C++ exception, valid until this thread's next call.
using Thunk = const char* (*)(void* const* arguments, void* result);

std::string encode_functions(const std::vector<Function>& functions);
std::vector<Function> decode_functions(std::string_view bytes);

}  // namespace opkiln::client
