#include <clang/AST/ASTContext.h>
#include <clang/AST/Attr.h>
#include <clang/AST/DeclTemplate.h>
#include <clang/AST/Mangle.h>
#include <clang/Basic/SourceManager.h>
#include <fmt/core.h>

#include "daemon/compile/comment_place.hpp"
#include "daemon/worker/scanned.hpp"
#include "daemon/worker/type_reader.hpp"

namespace opkiln::daemon {
namespace {

using client::FunctionKind;
using client::Param;
using client::ParamKind;

class SignatureReader {
 public:
  explicit SignatureReader(clang::ASTContext& ast) : m_ast(ast), m_types(ast) {}

  std::vector<Scanned> read() && {
    read_scope(*m_ast.getTranslationUnitDecl());
    return std::move(m_found);
  }

 private:
  std::string symbol_of(const clang::NamedDecl& declared, clang::GlobalDecl global) const {
    const std::unique_ptr<clang::MangleContext> mangler(m_ast.createMangleContext());
    if (!mangler->shouldMangleDeclName(&declared)) {
      return declared.getNameAsString();
    }
    std::string symbol;
    llvm::raw_string_ostream out(symbol);
    mangler->mangleName(global, out);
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
      } else if (const auto* variable = llvm::dyn_cast<clang::VarDecl>(decl);
                 variable && m_ast.getLangOpts().CUDA) {
        read_variable(*variable);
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

  void read_variable(const clang::VarDecl& variable) {
    if (const std::string name = variable.getNameAsString();
        name.starts_with(k_instantiation_prefix)) {
      if (const clang::FunctionDecl* kernel = kernel_in(variable)) {
        Scanned& scanned = m_found.emplace_back(describe(*kernel, FunctionKind::kernel));
        scanned.function.name = name.substr(std::strlen(k_instantiation_prefix));
        scanned.is_instantiation = true;
      }
      return;
    }
    const bool is_constant = variable.hasAttr<clang::CUDAConstantAttr>();
    if ((!is_constant && !variable.hasAttr<clang::CUDADeviceAttr>()) ||
        variable.hasAttr<clang::CUDASharedAttr>() || variable.getType().isConstant(m_ast) ||
        variable.isThisDeclarationADefinition() != clang::VarDecl::Definition ||
        llvm::isa<clang::VarTemplateSpecializationDecl>(variable)) {
      return;
    }
    Scanned& scanned = m_found.emplace_back(
        locate(variable, is_constant ? FunctionKind::constant : FunctionKind::variable));
    // Clang rejects a constructor whose body it has skipped, but then the type is still right.
    const bool is_known = is_understood(variable.getType()) &&
                          (!variable.isInvalidDecl() ||
                           variable.getType()->getBaseElementTypeUnsafe()->isRecordType());
    Param& value = scanned.function.params.emplace_back(
        is_known && !variable.getType()->isIncompleteType()
            ? m_types.describe(variable.getType())
            : Param{.type = "a type that Clang cannot read", .kind = ParamKind::opaque});
    value.name = "value";
    scanned.function.symbol = symbol_of(variable, &variable);
    // A managed variable's address is no constant.
    scanned.address = variable.hasAttr<clang::AnnotateAttr>() ? "" : "&" + scanned.qualified_name;
  }

  Scanned locate(const clang::DeclaratorDecl& declared, FunctionKind kind) const {
    const clang::SourceManager& sources = m_ast.getSourceManager();
    Scanned scanned{
        .function = {.kind = kind},
        .file = sources.getFilename(sources.getExpansionLoc(declared.getLocation())).str(),
        .first_line = sources.getExpansionLineNumber(declared.getBeginLoc()),
        .last_line = sources.getExpansionLineNumber(declared.getEndLoc())};
    llvm::raw_string_ostream name(scanned.qualified_name);
    declared.printQualifiedName(name, m_types.policy());
    scanned.function.name =
        kind == FunctionKind::host ? declared.getNameAsString() : scanned.qualified_name;
    if (const clang::RawComment* comment = m_ast.getRawCommentForAnyRedecl(&declared)) {
      scanned.function.doc = CommentPlace::of(sources.getFileOffset(comment->getBeginLoc()),
                                              comment->getRawText(sources))
                                 .encoded();
    }
    return scanned;
  }

  Scanned describe(const clang::FunctionDecl& function, FunctionKind kind) const {
    Scanned scanned = locate(function, kind);
    scanned.is_understood =
        !function.isInvalidDecl() &&
        std::ranges::all_of(function.parameters(), [](const clang::ParmVarDecl* declared) {
          return !declared->isInvalidDecl() && is_understood(declared->getType());
        });
    if (kind == FunctionKind::kernel_template || !scanned.is_understood) {
      return scanned;
    }
    // By default, Clang would name the host's stub for a kernel.
    scanned.function.symbol =
        kind == FunctionKind::host
            ? "opkiln_call_" + scanned.function.name
            : symbol_of(function, {&function, clang::KernelReferenceKind::Kernel});
    scanned.address = address_of(function, scanned.qualified_name);
    describe_result(function, scanned);
    for (const clang::ParmVarDecl* declared : function.parameters()) {
      Param& param = scanned.function.params.emplace_back(m_types.describe(declared->getType()));
      param.name = declared->getNameAsString();
      param.default_value = default_of(*declared);
      scanned.param_types.push_back(m_types.exact_name(declared->getType()));
      if (param.kind == ParamKind::opaque && kind == FunctionKind::host &&
          !is_plain_struct(declared->getType())) {
        scanned.refusal = fmt::format(
            "its parameter '{}' has the unsupported type '{}'. Use a number, a plain struct by "
            "value, a pointer to numbers, or a pointer or reference to opkiln::Tensor or "
            "opkiln::TensorList",
            param.name, param.type);
      }
    }
    return scanned;
  }

  bool is_plain_struct(clang::QualType type) const {
    return type->isRecordType() && type.isTriviallyCopyableType(m_ast) &&
           !m_types.exact_name(type).starts_with("opkiln::");
  }

  // The types are as they were written, since int64_t is not the same to every compiler.
  std::string address_of(const clang::FunctionDecl& function, const std::string& name) const {
    const clang::DeclContext* scope = function.getDeclContext()->getRedeclContext();
    if (scope->lookup(function.getDeclName()).isSingleResult()) {
      return "&" + name;
    }
    Words types;
    for (const clang::ParmVarDecl* declared : function.parameters()) {
      types.push_back(m_types.full_name(declared->getType()));
    }
    return fmt::format("static_cast<void (*)({})>(&{})", join(types, ", "), name);
  }

  void describe_result(const clang::FunctionDecl& function, Scanned& scanned) const {
    const clang::QualType result = function.getReturnType();
    scanned.result_type = m_types.exact_name(result);
    scanned.function.result = m_types.number_dtype(result);
    if (!result->isVoidType() && !scanned.function.result) {
      scanned.refusal =
          fmt::format("it returns the unsupported type '{}'. Return a number or nothing",
                      result.getAsString(m_types.policy()));
    } else if (function.isVariadic()) {
      scanned.refusal = "it takes '...', which cannot be checked. Declare each parameter";
    }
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
    if (value.isFloat() && m_types.number_dtype(given->getType())) {
      return value.getFloat().convertToDouble();
    }
    if (value.isInt() && declared.getType()->isBooleanType()) {
      return value.getInt().getBoolValue();
    }
    if (value.isInt() && m_types.number_dtype(declared.getType())) {
      return value.getInt().isSigned() ? client::Constant(value.getInt().getSExtValue())
                                       : client::Constant(value.getInt().getZExtValue());
    }
    if (value.isLValue() && value.isNullPointer()) {
      return std::monostate{};
    }
    return std::nullopt;
  }

  clang::ASTContext& m_ast;
  TypeReader m_types;
  std::vector<Scanned> m_found;
};

}  // namespace

std::vector<Scanned> read_signatures(clang::ASTContext& ast) { return SignatureReader(ast).read(); }

}  // namespace opkiln::daemon
