#include "daemon/worker/unnamed_variables.hpp"

#include <clang/AST/ASTContext.h>
#include <clang/AST/Attr.h>
#include <clang/AST/DeclTemplate.h>

namespace opkiln::daemon {
namespace {

namespace tok = clang::tok;

bool runs_on_device(const clang::FunctionDecl* function) {
  return function != nullptr &&
         (function->hasAttr<clang::CUDADeviceAttr>() || function->hasAttr<clang::CUDAGlobalAttr>());
}

bool is_unnamed_and_writable(const clang::VarDecl& variable) {
  const clang::ASTContext& ast = variable.getASTContext();
  const bool is_unnamed =
      variable.isStaticLocal()
          ? runs_on_device(llvm::dyn_cast<clang::FunctionDecl>(variable.getDeclContext()))
          : variable.hasAttr<clang::CUDADeviceAttr>() &&
                (variable.getDescribedVarTemplate() != nullptr ||
                 llvm::isa<clang::VarTemplateSpecializationDecl>(variable));
  return is_unnamed && !variable.getType().isConstant(ast) &&
         !variable.hasAttr<clang::CUDASharedAttr>();
}

}  // namespace

void UnnamedVariableFinder::watch(const clang::Token& token) {
  if (token.is(tok::kw_static) && m_after_device_function &&
      !m_sources.isInSystemHeader(token.getLocation())) {
    m_statics.emplace_back();
    m_in_declaration = true;
  }
  if (token.isOneOf(tok::semi, tok::equal, tok::l_brace, tok::l_square)) {
    m_in_declaration = false;
  }
  if (!m_in_declaration) {
    return;
  }
  Declaration& declared = m_statics.back();
  if (token.isOneOf(tok::l_paren, tok::less)) {
    ++declared.depth;
  } else if (token.isOneOf(tok::r_paren, tok::greater, tok::greatergreater)) {
    declared.depth -= token.is(tok::greatergreater) ? 2 : 1;
  } else if (token.isOneOf(tok::kw_const, tok::star) && declared.depth == 0) {
    declared.is_const = token.is(tok::kw_const);
  } else if (token.isOneOf(tok::identifier, tok::kw_operator)) {
    declared.names.push_back(token.getLocation());
  }
  // __shared__ has become an attribute by now.
  declared.is_exempt |=
      token.is(tok::kw_constexpr) || (token.is(tok::identifier) && declared.depth > 0 &&
                                      token.getIdentifierInfo()->getName() == "shared");
}

bool UnnamedVariableFinder::shouldSkipFunctionBody(clang::Decl* function) {
  m_after_device_function = runs_on_device(function->getAsFunction());
  return true;
}

bool UnnamedVariableFinder::has_found_any(const clang::ASTContext& ast) {
  // A `static` that declares nothing in the syntax tree is inside a body that was skipped.
  return has_writable_in(*ast.getTranslationUnitDecl()) ||
         std::ranges::any_of(m_statics, [&](const Declaration& declared) {
           return !declared.is_const && !declared.is_exempt &&
                  std::ranges::none_of(declared.names,
                                       [&](auto name) { return m_parsed_names.contains(name); });
         });
}

bool UnnamedVariableFinder::has_writable_in(const clang::DeclContext& scope) {
  return std::ranges::any_of(scope.decls(), [&](const clang::Decl* decl) {
    if (const auto* generic = llvm::dyn_cast<clang::TemplateDecl>(decl);
        generic != nullptr && generic->getTemplatedDecl() != nullptr) {
      decl = generic->getTemplatedDecl();
    }
    if (m_sources.isInSystemHeader(decl->getLocation())) {
      return false;
    }
    m_parsed_names.insert(decl->getLocation());
    const auto* variable = llvm::dyn_cast<clang::VarDecl>(decl);
    const auto* inner = llvm::dyn_cast<clang::DeclContext>(decl);
    return variable != nullptr ? is_unnamed_and_writable(*variable)
                               : inner != nullptr && has_writable_in(*inner);
  });
}

}  // namespace opkiln::daemon
