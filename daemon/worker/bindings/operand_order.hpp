// g++ evaluates a call's arguments from the last to the first, and Clang from the first to the
// last. This refuses code in which one operand may change what another sees.
#pragma once

#include <set>

#include "daemon/worker/bindings/scope.hpp"
#include "daemon/worker/bindings/syntax.hpp"

namespace opkiln::daemon {

class OperandOrder {
 public:
  explicit OperandOrder(SourceScope& scope) : m_scope(scope) {}

  // Of one of the user's functions or variables.
  void check(const clang::Decl& declaration) { effects_of(declaration); }

 private:
  // Local variables go by name. All else is one shared state.
  struct Effects {
    std::set<const clang::VarDecl*> read;
    std::set<const clang::VarDecl*> written;
    bool reads_shared = false;
    bool writes_shared = false;
    bool reads_alias = false;  // Through a pointer or a reference, which may lead to a local.

    void add(const Effects& other);
    bool disturbs(const Effects& other) const;
  };

  Effects effects_of(const clang::Decl& declaration);
  Effects effects_of(const clang::Stmt& statement);
  Effects effects_of_operands(const clang::Stmt& whole, llvm::ArrayRef<const clang::Expr*> operands,
                              bool are_ordered);
  Effects effects_of_call(const clang::CallExpr& call);
  void add_read(const clang::VarDecl& variable, Effects& effects) const;
  void add_write(const clang::Expr& target, Effects& effects, bool is_moved = false);
  void add_callee(const clang::FunctionDecl& callee, llvm::ArrayRef<const clang::Expr*> arguments,
                  Effects& effects);
  void note_escape(const clang::Expr& place);

  SourceScope& m_scope;
  std::map<const clang::Decl*, Effects> m_known;
  std::set<const clang::VarDecl*> m_escaped;  // Locals that other code may reach.
  const clang::Decl* m_function = nullptr;
};

}  // namespace opkiln::daemon
