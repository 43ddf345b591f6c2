#include "daemon/worker/bindings/equivalence.hpp"

#include <clang/AST/ASTContext.h>
#include <clang/AST/DeclTemplate.h>
#include <llvm/IR/Module.h>

#include "daemon/worker/bindings/numerics.hpp"
#include "daemon/worker/bindings/operand_order.hpp"

namespace opkiln::daemon {
namespace {

void require_visible(const clang::NamedDecl& declaration, clang::SourceLocation place,
                     SourceScope& scope) {
  if (!scope.is_visible(declaration)) {
    scope.refuse(place, declaration.getQualifiedNameAsString() +
                            " is from a header that the source does not include");
  }
}

// <math.h> adds C++'s overloads to C's functions. For doubles and integers they are the same.
const clang::NamedDecl& what_it_needs(const clang::DeclRefExpr& name) {
  const auto* function = llvm::dyn_cast<clang::FunctionDecl>(name.getDecl());
  const auto is_integer = [](auto* parameter) { return parameter->getType()->isIntegerType(); };
  const bool is_cs =
      function && name.getFoundDecl()->getDeclContext()->getRedeclContext()->isTranslationUnit() &&
      (function->isExternC() || (function->isInStdNamespace() && function->getPrimaryTemplate() &&
                                 function->getReturnType()->isRealFloatingType() &&
                                 llvm::all_of(function->parameters(), is_integer)));
  return is_cs ? *function : *name.getFoundDecl();
}

// A name could lead to something better among the headers that only Clang has read.
void check_names(const clang::Stmt& statement, SourceScope& scope) {
  const clang::SourceLocation place = statement.getBeginLoc();
  if (const auto* name = llvm::dyn_cast<clang::DeclRefExpr>(&statement)) {
    require_visible(what_it_needs(*name), place, scope);
  } else if (const auto* member = llvm::dyn_cast<clang::MemberExpr>(&statement)) {
    require_visible(*member->getMemberDecl(), place, scope);
  } else if (const auto* made = llvm::dyn_cast<clang::CXXConstructExpr>(&statement)) {
    require_visible(*made->getConstructor(), place, scope);
  } else if (const auto* own = llvm::dyn_cast<clang::PredefinedExpr>(&statement)) {
    // In a library's macro, such as assert, it is only a message.
    if (own->getIdentKind() == clang::PredefinedIdentKind::PrettyFunction &&
        scope.is_spelled_by_user(place)) {
      scope.refuse(place, "__PRETTY_FUNCTION__ has another text");
    }
  }
  for (const clang::Stmt* part : parts_of(statement)) {
    check_names(*part, scope);
  }
}

bool has_plain_arguments(llvm::ArrayRef<clang::TemplateArgument> arguments) {
  return llvm::all_of(arguments, [](const clang::TemplateArgument& argument) {
    using Argument = clang::TemplateArgument;
    switch (argument.getKind()) {
      case Argument::Pack:
        return has_plain_arguments(argument.pack_elements());
      case Argument::Declaration:
        return llvm::isa<clang::FunctionDecl, clang::VarDecl>(argument.getAsDecl());
      default:
        return argument.getKind() == Argument::Type || argument.getKind() == Argument::Integral ||
               argument.getKind() == Argument::Template;
    }
  });
}

// Compilers and their releases disagree on how to spell expressions and constraints in a symbol,
// and on how to number lambdas.
bool has_agreed_symbol(const clang::Decl& declaration) {
  if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(&declaration)) {
    if (const clang::FunctionTemplateDecl* pattern = function->getPrimaryTemplate()) {
      const std::string type =
          pattern->getTemplatedDecl()->getType().getCanonicalType().getAsString();
      if (contains(type, "decltype") || contains(type, "typename ") ||
          pattern->hasAssociatedConstraints() ||
          !has_plain_arguments(function->getTemplateSpecializationArgs()->asArray())) {
        return false;
      }
    }
  } else if (const auto* record = llvm::dyn_cast<clang::CXXRecordDecl>(&declaration)) {
    const auto* special = llvm::dyn_cast<clang::ClassTemplateSpecializationDecl>(record);
    if (record->isLambda() ||
        (special && !has_plain_arguments(special->getTemplateArgs().asArray()))) {
      return false;
    }
  }
  const clang::DeclContext* around = declaration.getDeclContext();
  return !around || has_agreed_symbol(*clang::Decl::castFromDeclContext(around));
}

// Two copies of an inline function or of a constant do no harm. Two of a variable do.
bool must_match_other_objects(const llvm::GlobalObject& symbol) {
  const auto* variable = llvm::dyn_cast<llvm::GlobalVariable>(&symbol);
  return !symbol.hasLocalLinkage() &&
         (symbol.isDeclarationForLinker() || !symbol.isDiscardableIfUnused() ||
          (variable && !variable->isConstant()));
}

}  // namespace

void check_equivalence(clang::CodeGenerator& generator, SourceScope& scope) {
  OperandOrder order(scope);
  for (const llvm::GlobalObject& symbol : generator.GetModule()->global_objects()) {
    const auto* declaration =
        llvm::dyn_cast_or_null<clang::NamedDecl>(generator.GetDeclForMangledName(symbol.getName()));
    if (!declaration || !scope.refusal().empty()) {
      continue;
    }
    const clang::SourceLocation place = place_of(*declaration);
    require_visible(*declaration, place, scope);
    if (is_torchs(*declaration) && plain_name(*declaration) == "get_type_index") {
      scope.refuse(place, "torch's number for a type depends on the compiler");
    }
    const bool is_users = scope.is_users(place);
    if (is_users && must_match_other_objects(symbol) && !has_agreed_symbol(*declaration)) {
      scope.refuse(place, "g++ may give this another symbol");
    }
    if (symbol.isDeclaration()) {
      continue;
    }
    refuse_numerical_code(*declaration, scope);
    if (is_users) {
      order.check(*declaration);
      for (const clang::Stmt* code : code_of(*declaration)) {
        check_names(*code, scope);
      }
    }
  }
}

// The header has instantiated the library's templates for the library's types already.
void check_declaration(const clang::Decl& declaration, SourceScope& scope) {
  const auto* partial = llvm::dyn_cast<clang::ClassTemplatePartialSpecializationDecl>(&declaration);
  if (partial && outermost_namespace(*partial) == "pybind11" &&
      scope.is_users(partial->getLocation())) {
    scope.refuse(partial->getLocation(), "it may change how pybind11 converts torch's types");
  } else if (llvm::isa<clang::FileScopeAsmDecl>(declaration)) {
    scope.refuse(declaration.getLocation(), "it has assembly");
  } else if (llvm::isa<clang::NamespaceDecl, clang::LinkageSpecDecl>(declaration)) {
    for (const clang::Decl* inner : llvm::cast<clang::DeclContext>(declaration).noload_decls()) {
      check_declaration(*inner, scope);
    }
  }
}

}  // namespace opkiln::daemon
