// What the scanner learns about an op's functions and kernels, and what calls are checked against.
#pragma once

#include <opkiln/op.h>

#include "base/packing.hpp"

namespace opkiln {

template <class Whole>
  requires std::is_same_v<const Whole, const DType>
auto fields_of(Whole& dtype) {
  return std::tie(dtype.code, dtype.bits, dtype.lanes);
}

}  // namespace opkiln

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

// Records hold lists of Functions: a change to their fields needs a new k_key_version.
struct Param {
  std::string name;  // Empty if the source gives none.
  std::string type;  // As C++ spells it.
  ParamKind kind = ParamKind::scalar;
  DType dtype{};
  bool writable = false;   // Points or refers to non-const.
  bool nullable = false;   // A pointer, not a reference.
  std::uint32_t size = 0;  // Of the argument itself: 8 for pointers and references.
  std::optional<Constant> default_value;

  OPKILN_FIELDS(name, type, kind, dtype, writable, nullable, size, default_value)
};

enum class FunctionKind { host, kernel, kernel_template };

struct Function {
  std::string name;  // With its namespaces; an instantiation also has its template arguments.
  FunctionKind kind = FunctionKind::host;
  std::string symbol;  // What to look up in the library or the device image.
  std::string doc;
  std::vector<Param> params;    // Empty for a kernel_template.
  std::optional<DType> result;  // Nothing for void.

  OPKILN_FIELDS(name, kind, symbol, doc, params, result)
};

// The type of a host Function's symbol. arguments[i] points at the value of params[i], just as in
// cuLaunchKernel; a reference is passed as a pointer. `result` has room for 8 bytes. Returns null,
// or the text of a C++ exception, valid until this thread's next call.
using Thunk = const char* (*)(void* const* arguments, void* result);

using Functions = std::vector<Function>;

}  // namespace opkiln::client
