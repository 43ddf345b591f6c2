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

// DLPack's codes, beyond those that op.h names.
constexpr DType k_float8_e4m3{10, 8, 1};
constexpr DType k_float8_e5m2{12, 8, 1};
constexpr DType k_float8_e8m0{14, 8, 1};
constexpr u8 k_struct_code = 3;

// What a pointer to a struct points at: `lanes` has its size, and `bits` its alignment in bytes.
constexpr DType struct_dtype(u64 size, u64 alignment) {
  return {k_struct_code, static_cast<u8>(std::min<u64>(alignment, 128)),
          static_cast<u16>(size <= UINT16_MAX ? size : 1)};
}

enum class ParamKind {
  scalar,       // bool, an integer, an enum, or a float of 16 to 64 bits
  pointer,      // T*; dtype.bits is 0 for void*, which takes any dtype
  tensor,       // opkiln::Tensor, by pointer or reference
  tensor_list,  // opkiln::TensorList, by pointer or reference
  context,      // const opkiln::Context&, which the client supplies
  opaque,       // any other type, whose size alone is known; if nullable, a pointer to one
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

// The last two are __device__ and __constant__ variables, whose one parameter is their value.
enum class FunctionKind { host, kernel, kernel_template, variable, constant };

struct Function {
  std::string name;  // With its namespaces; an instantiation also has its template arguments.
  FunctionKind kind = FunctionKind::host;
  std::string symbol;  // In the library or the image. Empty if the parameters are not known.
  std::string doc;
  std::vector<Param> params;
  std::optional<DType> result;  // Nothing for void.

  bool is_variable() const { return kind >= FunctionKind::variable; }

  OPKILN_FIELDS(name, kind, symbol, doc, params, result)
};

// The type of a host Function's symbol. arguments[i] points at the value of params[i], just as in
// cuLaunchKernel; a reference is passed as a pointer. `result` has room for 8 bytes. Returns null,
// or the text of a C++ exception, valid until this thread's next call.
using Thunk = const char* (*)(void* const* arguments, void* result);

using Functions = std::vector<Function>;

// Each image has its own copy of an op's variables. If kernels can write one, all the kernels that
// a process uses must therefore be in one image.
bool needs_one_image(const Functions& functions);

inline bool is_instantiation(std::string_view name) { return name.find('<') != name.npos; }

// One spelling for any spacing. Throws Error for what is not a name, since it becomes source.
std::string normalise_instantiation(std::string_view name);

}  // namespace opkiln::client
