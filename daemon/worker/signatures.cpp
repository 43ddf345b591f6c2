#include <clang/AST/ASTContext.h>
#include <clang/AST/Attr.h>
#include <clang/AST/DeclTemplate.h>
#include <clang/AST/Mangle.h>
#include <clang/AST/QualTypeNames.h>
#include <clang/Basic/SourceManager.h>
#include <fmt/core.h>

#include "daemon/compile/comment_place.hpp"
#include "daemon/worker/scanned.hpp"

namespace opkiln::daemon {
namespace {

using client::FunctionKind;
using client::Param;
using client::ParamKind;

class SignatureReader {
 public:
  explicit SignatureReader(clang::ASTContext& ast) : m_ast(ast), m_policy(ast.getLangOpts()) {
    m_policy.SuppressUnwrittenScope = true;
  }

  std::vector<Scanned> read() && {
    const clang::TranslationUnitDecl* unit = m_ast.getTranslationUnitDecl();
    const auto wanted = unit->lookup(&m_ast.Idents.get(k_instantiation_variable));
    if (wanted.empty()) {
      read_scope(*unit);
    } else if (const clang::FunctionDecl* kernel =
                   kernel_in(*wanted.find_first<clang::VarDecl>())) {
      m_found.push_back(describe(*kernel, FunctionKind::kernel));
    }
    return std::move(m_found);
  }

 private:
  // By default, Clang would name the host's stub for the kernel.
  std::string kernel_symbol(const clang::FunctionDecl& kernel) const {
    if (kernel.isExternC()) {
      return kernel.getNameAsString();
    }
    std::string symbol;
    llvm::raw_string_ostream out(symbol);
    std::unique_ptr<clang::MangleContext>(m_ast.createMangleContext())
        ->mangleName(clang::GlobalDecl(&kernel, clang::KernelReferenceKind::Kernel), out);
    return symbol;
  }

  static const clang::FunctionDecl* kernel_in(const clang::VarDecl& pointer) {
    const auto* address = llvm::dyn_cast_or_null<clang::UnaryOperator>(pointer.getInit());
    const auto* name =
        address ? llvm::dyn_cast<clang::DeclRefExpr>(address->getSubExpr()) : nullptr;
    return name && name->getDecl()->hasAttr<clang::CUDAGlobalAttr>()
               ? name->getDecl()->getAsFunction()
               : nullptr;
  }

  void read_scope(const clang::DeclContext& scope) {
    for (const clang::Decl* decl : scope.decls()) {
      if (m_ast.getSourceManager().isInSystemHeader(decl->getLocation())) {
        continue;
      }
      const clang::FunctionDecl* function = decl->getAsFunction();
      if (llvm::isa<clang::NamespaceDecl, clang::LinkageSpecDecl>(decl)) {
        read_scope(*llvm::cast<clang::DeclContext>(decl));
      } else if (function && function->isThisDeclarationADefinition() &&
                 !function->isFunctionTemplateSpecialization()) {
        read_function(*function);
      }
    }
  }

  void read_function(const clang::FunctionDecl& function) {
    if (!m_ast.getLangOpts().CUDA) {
      if (function.isExternC()) {
        m_found.push_back(describe(function, FunctionKind::host));
      }
    } else if (function.hasAttr<clang::CUDAGlobalAttr>()) {
      const bool is_template = function.getDescribedFunctionTemplate() != nullptr;
      m_found.push_back(
          describe(function, is_template ? FunctionKind::kernel_template : FunctionKind::kernel));
    }
  }

  Scanned describe(const clang::FunctionDecl& function, FunctionKind kind) const {
    const clang::SourceManager& sources = m_ast.getSourceManager();
    Scanned scanned{
        .function = {.kind = kind},
        .file = sources.getFilename(sources.getExpansionLoc(function.getLocation())).str(),
        .first_line = sources.getExpansionLineNumber(function.getBeginLoc()),
        .last_line = sources.getExpansionLineNumber(function.getEndLoc())};
    llvm::raw_string_ostream name(scanned.qualified_name);
    function.printQualifiedName(name, m_policy);
    scanned.function.name =
        kind == FunctionKind::host ? function.getNameAsString() : scanned.qualified_name;
    if (const clang::RawComment* comment = m_ast.getRawCommentForAnyRedecl(&function)) {
      scanned.function.doc = CommentPlace::of(sources.getFileOffset(comment->getBeginLoc()),
                                              comment->getRawText(sources))
                                 .encoded();
    }
    if (kind == FunctionKind::kernel_template || function.isInvalidDecl()) {
      return scanned;
    }
    scanned.function.symbol = kind == FunctionKind::host ? "opkiln_call_" + scanned.function.name
                                                         : kernel_symbol(function);
    describe_result(function, scanned);
    for (const clang::ParmVarDecl* declared : function.parameters()) {
      const Param& param = scanned.function.params.emplace_back(describe_param(*declared, kind));
      scanned.param_types.push_back(exact_name(declared->getType()));
      if (param.kind == ParamKind::opaque && kind == FunctionKind::host) {
        scanned.refusal = fmt::format(
            "its parameter '{}' has the unsupported type '{}'. Use a number, a pointer to numbers, "
            "or "
            "a pointer or reference to opkiln::Tensor or opkiln::TensorList",
            param.name, param.type);
      }
    }
    return scanned;
  }

  void describe_result(const clang::FunctionDecl& function, Scanned& scanned) const {
    const clang::QualType result = function.getReturnType();
    scanned.result_type = exact_name(result);
    scanned.function.result = scalar_dtype(result);
    if (!result->isVoidType() && !scanned.function.result) {
      scanned.refusal =
          fmt::format("it returns the unsupported type '{}'. Return a number or nothing",
                      result.getAsString(m_policy));
    } else if (function.isVariadic()) {
      scanned.refusal = "it takes '...', which cannot be checked. Declare each parameter";
    }
  }

  Param describe_param(const clang::ParmVarDecl& declared, FunctionKind kind) const {
    const clang::QualType type = declared.getType();
    const bool indirect = type->isPointerType() || type->isLValueReferenceType();
    Param param{.name = declared.getNameAsString(),
                .type = type.getLocalUnqualifiedType().getAsString(m_policy),
                .kind = ParamKind::opaque,
                .writable = indirect && !type->getPointeeType().isConstQualified(),
                .nullable = type->isPointerType(),
                .size = static_cast<std::uint32_t>(m_ast.getTypeSize(type) / 8),
                .default_value = default_of(declared)};
    const std::string pointee = indirect ? exact_name(type->getPointeeType()) : "";
    if (const auto scalar = scalar_dtype(type)) {
      param.kind = ParamKind::scalar;
      param.dtype = *scalar;
    } else if (const auto element =
                   param.nullable ? element_dtype(type->getPointeeType()) : std::nullopt) {
      param.kind = ParamKind::pointer;
      param.dtype = *element;
    } else if (kind == FunctionKind::host) {
      param.kind = pointee == "opkiln::Tensor"       ? ParamKind::tensor
                   : pointee == "opkiln::TensorList" ? ParamKind::tensor_list
                   : pointee == "opkiln::Context"    ? ParamKind::context
                                                     : ParamKind::opaque;
    }
    return param;
  }

  std::optional<DType> scalar_dtype(clang::QualType type) const {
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

  std::optional<DType> element_dtype(clang::QualType type) const {
    static const std::map<std::string, DType> by_name{
        {"void", {}},
        {"opkiln::half", k_float16},
        {"__half", k_float16},
        {"_Float16", k_float16},
        {"__fp16", k_float16},
        {"opkiln::bfloat16", k_bfloat16},
        {"__nv_bfloat16", k_bfloat16},
        {"__bf16", k_bfloat16},
        {"__half2", {DType::k_float, 16, 2}},
        {"__nv_bfloat162", {DType::k_bfloat, 16, 2}},
        {"float2", {DType::k_float, 32, 2}},
        {"float4", {DType::k_float, 32, 4}},
        {"double2", {DType::k_float, 64, 2}},
        {"int2", {DType::k_int, 32, 2}},
        {"int4", {DType::k_int, 32, 4}},
        {"uchar4", {DType::k_uint, 8, 4}},
        {"std::complex<float>", {DType::k_complex, 64, 1}},
        {"std::complex<double>", {DType::k_complex, 128, 1}}};
    const auto named = by_name.find(exact_name(type));
    return named != by_name.end() ? named->second : scalar_dtype(type);
  }

  std::optional<client::Constant> default_of(const clang::ParmVarDecl& declared) const {
    const clang::Expr* given = declared.hasUninstantiatedDefaultArg()
                                   ? declared.getUninstantiatedDefaultArg()
                                   : declared.getInit();
    clang::Expr::EvalResult result;
    if (!given || given->isValueDependent() || !given->EvaluateAsRValue(result, m_ast)) {
      return std::nullopt;
    }
    const clang::APValue& value = result.Val;
    if (value.isFloat() && scalar_dtype(given->getType())) {
      return value.getFloat().convertToDouble();
    }
    if (value.isInt() && declared.getType()->isBooleanType()) {
      return value.getInt().getBoolValue();
    }
    if (value.isInt() && scalar_dtype(declared.getType())) {
      return value.getInt().isSigned() ? client::Constant(value.getInt().getSExtValue())
                                       : client::Constant(value.getInt().getZExtValue());
    }
    if (value.isLValue() && value.isNullPointer()) {
      return std::monostate{};
    }
    return std::nullopt;
  }

  std::string exact_name(clang::QualType type) const {
    return clang::TypeName::getFullyQualifiedName(type.getCanonicalType().getUnqualifiedType(),
                                                  m_ast, m_policy);
  }

  clang::ASTContext& m_ast;
  clang::PrintingPolicy m_policy;
  std::vector<Scanned> m_found;
};

}  // namespace

std::vector<Scanned> read_signatures(clang::ASTContext& ast) { return SignatureReader(ast).read(); }

}  // namespace opkiln::daemon
