// Small questions about Clang's syntax tree.
#pragma once

#include <clang/AST/DeclCXX.h>
#include <clang/AST/ExprCXX.h>

namespace opkiln::daemon {

// Empty for an operator or a constructor.
inline llvm::StringRef plain_name(const clang::NamedDecl& declaration) {
  return declaration.getIdentifier() ? declaration.getName() : "";
}

inline llvm::StringRef outermost_namespace(const clang::Decl& declaration) {
  llvm::StringRef name;
  for (const auto* around = declaration.getDeclContext(); around; around = around->getParent()) {
    if (const auto* space = llvm::dyn_cast<clang::NamespaceDecl>(around)) {
      name = space->getName();
    }
  }
  return name;
}

inline bool is_torchs(const clang::Decl& declaration) {
  const llvm::StringRef space = outermost_namespace(declaration);
  return space == "at" || space == "c10" || space == "torch";
}

// What runs for a statement, with what it leaves to defaults. A lambda's body runs only later.
inline llvm::SmallVector<const clang::Stmt*> parts_of(const clang::Stmt& statement) {
  llvm::SmallVector<const clang::Stmt*> parts;
  if (const auto* lambda = llvm::dyn_cast<clang::LambdaExpr>(&statement)) {
    parts.append(lambda->capture_init_begin(), lambda->capture_init_end());
  } else if (const auto* argument = llvm::dyn_cast<clang::CXXDefaultArgExpr>(&statement)) {
    parts.push_back(argument->getExpr());
  } else if (const auto* member = llvm::dyn_cast<clang::CXXDefaultInitExpr>(&statement)) {
    parts.push_back(member->getExpr());
  } else if (!llvm::isa<clang::UnaryExprOrTypeTraitExpr, clang::CXXNoexceptExpr>(statement)) {
    parts.append(statement.child_begin(), statement.child_end());
  }
  llvm::erase(parts, nullptr);
  return parts;
}

// A function's initialisers and body, or a variable's initialiser.
inline llvm::SmallVector<const clang::Stmt*> code_of(const clang::Decl& declaration) {
  llvm::SmallVector<const clang::Stmt*> code;
  if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(&declaration)) {
    const clang::FunctionDecl* definition = nullptr;
    const clang::Stmt* body = function->getBody(definition);
    if (const auto* constructor = llvm::dyn_cast_or_null<clang::CXXConstructorDecl>(definition)) {
      for (const clang::CXXCtorInitializer* each : constructor->inits()) {
        code.push_back(each->getInit());
      }
    }
    code.push_back(body);
  } else if (const auto* variable = llvm::dyn_cast<clang::VarDecl>(&declaration)) {
    code.push_back(variable->getAnyInitializer());
  }
  llvm::erase(code, nullptr);
  return code;
}

// Where it is defined, which for the user's definition of a library's declaration is in their file.
inline clang::SourceLocation place_of(const clang::Decl& declaration) {
  const auto* function = llvm::dyn_cast<clang::FunctionDecl>(&declaration);
  return function && function->getDefinition() ? function->getDefinition()->getLocation()
                                               : declaration.getLocation();
}

}  // namespace opkiln::daemon
