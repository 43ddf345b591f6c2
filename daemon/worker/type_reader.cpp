#include "daemon/worker/type_reader.hpp"

#include <clang/AST/DeclTemplate.h>
#include <clang/AST/QualTypeNames.h>

namespace opkiln::daemon {
namespace {

using client::ParamKind;

std::optional<DType> dtype_named(const std::string& name) {
  using client::k_float8_e4m3, client::k_float8_e5m2, client::k_float8_e8m0;
  const auto times = [](u16 lanes, DType one) { return DType{one.code, one.bits, lanes}; };
  static const std::map<std::string, DType> by_name{{"opkiln::half", k_float16},
                                                    {"_Float16", k_float16},
                                                    {"__fp16", k_float16},
                                                    {"__half", k_float16},
                                                    {"__half2", times(2, k_float16)},
                                                    {"c10::Half", k_float16},
                                                    {"cutlass::half_t", k_float16},
                                                    {"opkiln::bfloat16", k_bfloat16},
                                                    {"__bf16", k_bfloat16},
                                                    {"__nv_bfloat16", k_bfloat16},
                                                    {"__nv_bfloat162", times(2, k_bfloat16)},
                                                    {"c10::BFloat16", k_bfloat16},
                                                    {"cutlass::bfloat16_t", k_bfloat16},
                                                    {"__nv_fp8_e4m3", k_float8_e4m3},
                                                    {"__nv_fp8x2_e4m3", times(2, k_float8_e4m3)},
                                                    {"__nv_fp8x4_e4m3", times(4, k_float8_e4m3)},
                                                    {"c10::Float8_e4m3fn", k_float8_e4m3},
                                                    {"cutlass::float_e4m3_t", k_float8_e4m3},
                                                    {"__nv_fp8_e5m2", k_float8_e5m2},
                                                    {"__nv_fp8x2_e5m2", times(2, k_float8_e5m2)},
                                                    {"__nv_fp8x4_e5m2", times(4, k_float8_e5m2)},
                                                    {"c10::Float8_e5m2", k_float8_e5m2},
                                                    {"cutlass::float_e5m2_t", k_float8_e5m2},
                                                    {"__nv_fp8_e8m0", k_float8_e8m0}};
  const auto named = by_name.find(name);
  return named != by_name.end() ? std::optional(named->second) : std::nullopt;
}

// The standard's, libcu++'s, Thrust's and torch's are all laid out as two parts.
std::optional<DType> complex_dtype(const std::string& name) {
  for (const char* library : {"std", "cuda::std", "thrust", "c10", "cutlass"}) {
    for (const auto& [part, bits] : {std::pair("float", u8{64}), {"double", u8{128}}}) {
      if (name == std::string(library) + "::complex<" + part + ">") {
        return DType{DType::k_complex, bits, 1};
      }
    }
  }
  return std::nullopt;
}

bool are_understood(llvm::ArrayRef<clang::TemplateArgument> arguments) {
  return std::ranges::all_of(arguments, [](const clang::TemplateArgument& argument) {
    return argument.getKind() != clang::TemplateArgument::Type ||
           is_understood(argument.getAsType());
  });
}

}  // namespace

bool is_understood(clang::QualType type) {
  const clang::Type* plain = type.getTypePtr();
  const auto* alias = llvm::dyn_cast<clang::TypedefType>(plain);
  const auto* special = llvm::dyn_cast<clang::TemplateSpecializationType>(plain);
  if (plain->containsErrors() || (alias != nullptr && alias->getDecl()->isInvalidDecl()) ||
      (special != nullptr && !are_understood(special->template_arguments()))) {
    return false;
  }
  if (const clang::QualType inner = plain->getLocallyUnqualifiedSingleStepDesugaredType();
      inner.getTypePtr() != plain) {
    return is_understood(inner);
  }
  if (const clang::QualType pointee = plain->getPointeeType(); !pointee.isNull()) {
    return is_understood(pointee);
  }
  if (const auto* array = llvm::dyn_cast<clang::ArrayType>(plain)) {
    return is_understood(array->getElementType());
  }
  const clang::TagDecl* tag = plain->getAsTagDecl();
  return tag == nullptr || !tag->isInvalidDecl();
}

TypeReader::TypeReader(clang::ASTContext& ast) : m_ast(ast), m_policy(ast.getLangOpts()) {
  m_policy.SuppressUnwrittenScope = true;
}

std::string TypeReader::full_name(clang::QualType type) const {
  return clang::TypeName::getFullyQualifiedName(type, m_ast, m_policy);
}

std::string TypeReader::exact_name(clang::QualType type) const {
  return full_name(type.getCanonicalType().getUnqualifiedType());
}

std::optional<DType> TypeReader::number_dtype(clang::QualType type) const {
  const auto sized = [&](DType::Code code) {
    return DType{code, static_cast<u8>(m_ast.getTypeSize(type)), 1};
  };
  if (type->isBooleanType()) {
    return sized(DType::k_bool);
  }
  if (type->isIntegralOrEnumerationType() && !type->isBitIntType() &&
      m_ast.getTypeSize(type) <= 64) {
    return sized(type->isSignedIntegerOrEnumerationType() ? DType::k_int : DType::k_uint);
  }
  if (type->isSpecificBuiltinType(clang::BuiltinType::Float) ||
      type->isSpecificBuiltinType(clang::BuiltinType::Double)) {
    return sized(DType::k_float);
  }
  return std::nullopt;
}

// CUDA's vectors are global structs with names like float4, whose members are x, y, z and w.
std::optional<DType> TypeReader::vector_dtype(const clang::RecordDecl& record) const {
  const std::string name = record.getQualifiedNameAsString();
  const std::string stem = name.substr(0, name.find_first_of("1234"));
  const Words stems =
      split("char uchar short ushort int uint long ulong longlong ulonglong float double", " ");
  if (stem == name || record.field_empty() || std::ranges::count(stems, stem) == 0) {
    return std::nullopt;
  }
  const auto lanes = static_cast<u16>(name[stem.size()] - '0');
  const std::optional<DType> lane = number_dtype(record.field_begin()->getType());
  return lane && std::distance(record.field_begin(), record.field_end()) == lanes
             ? std::optional(DType{lane->code, lane->bits, lanes})
             : std::nullopt;
}

std::optional<DType> TypeReader::element_dtype(clang::QualType type) const {
  const std::string name = exact_name(type);
  const clang::RecordDecl* record = type->getAsRecordDecl();
  for (const std::optional<DType>& dtype :
       {number_dtype(type), dtype_named(name), complex_dtype(name),
        record != nullptr ? vector_dtype(*record) : std::nullopt}) {
    if (dtype) {
      return dtype;
    }
  }
  return std::nullopt;
}

client::Param TypeReader::describe(clang::QualType type) const {
  const bool is_device = m_ast.getLangOpts().CUDA != 0;
  const bool indirect = type->isPointerType() || type->isLValueReferenceType();
  const clang::QualType target = indirect ? type->getPointeeType() : type;
  const std::optional<DType> element = element_dtype(m_ast.getBaseElementType(target));
  client::Param param{.type = type.getLocalUnqualifiedType().getAsString(m_policy),
                      .kind = ParamKind::opaque,
                      .dtype = element.value_or(DType{}),
                      .writable = indirect && !target.isConstQualified(),
                      .nullable = type->isPointerType() || (indirect && is_device),
                      .size = static_cast<std::uint32_t>(m_ast.getTypeSize(type) / 8)};
  const std::string name = exact_name(target);
  if (!indirect) {
    const bool is_16_bit_float = param.dtype == k_float16 || param.dtype == k_bfloat16;
    param.kind = number_dtype(type) || (is_16_bit_float && !type->isArrayType())
                     ? ParamKind::scalar
                     : ParamKind::opaque;
  } else if (param.nullable && !target->isArrayType() && (element || target->isVoidType())) {
    param.kind = ParamKind::pointer;
  } else if (!is_device) {
    param.kind = name == "opkiln::Tensor"       ? ParamKind::tensor
                 : name == "opkiln::TensorList" ? ParamKind::tensor_list
                 : name == "opkiln::Context"    ? ParamKind::context
                                                : ParamKind::opaque;
  } else if (!element && !target->isIncompleteType() && !target->isFunctionType()) {
    param.dtype =
        client::struct_dtype(m_ast.getTypeSize(target) / 8, m_ast.getTypeAlign(target) / 8);
  }
  return param;
}

}  // namespace opkiln::daemon
