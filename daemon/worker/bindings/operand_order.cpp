#include "daemon/worker/bindings/operand_order.hpp"

#include <clang/AST/ASTContext.h>
#include <clang/AST/Attr.h>
#include <clang/Basic/Builtins.h>

namespace opkiln::daemon {
namespace {

using llvm::dyn_cast;
using llvm::isa;

// These take what they could change, and only look at it or lead into it.
constexpr std::array k_accessors{"begin",      "end",       "rbegin", "rend",     "data",
                                 "at",         "get",       "value",  "front",    "back",
                                 "find",       "top",       "tie",    "ref",      "addressof",
                                 "make_tuple", "make_pair", "cast",   "value_or", "make_optional"};
// Parts of the names of torch's functions that draw random numbers or change a setting.
constexpr std::array k_stateful_words{
    "rand",  "normal",    "bernoulli", "multinomial", "dropout",  "poisson", "binomial", "rrelu",
    "gamma", "dirichlet", "seed",      "backward",    "FromPool", "gumbel",  "attention"};

bool is_accessor(const clang::FunctionDecl& function) {
  const auto kind = function.getOverloadedOperator();
  const bool wraps = isa<clang::CXXConstructorDecl>(function) && function.getPrimaryTemplate();
  return wraps || kind == clang::OO_Subscript || kind == clang::OO_Arrow ||
         kind == clang::OO_Star || isa<clang::CXXConversionDecl>(function) ||
         llvm::is_contained(k_accessors, plain_name(function));
}

bool is_move(const clang::FunctionDecl& function) {
  return function.isInStdNamespace() && function.getNumParams() == 1 &&
         (plain_name(function) == "move" || plain_name(function) == "forward");
}

// These write only where their arguments point.
bool is_cuda_query(const clang::FunctionDecl& function) {
  const llvm::StringRef name = plain_name(function);
  return (name.starts_with("cudaGet") || name.starts_with("cudaDeviceGet") ||
          name.ends_with("GetErrorString")) &&
         name != "cudaGetLastError";
}

// Of two operands that fail, either may be the one to say so.
bool ends_in_failure(const clang::Stmt& statement) {
  const auto* block = dyn_cast<clang::CompoundStmt>(&statement);
  const auto* last = llvm::dyn_cast_or_null<clang::Expr>(block ? block->body_back() : nullptr);
  const auto* call = last ? dyn_cast<clang::CallExpr>(last->IgnoreImplicit()) : nullptr;
  return call && call->getDirectCallee() && call->getDirectCallee()->isNoReturn();
}

// A tensor is a handle, so that even its const methods may write.
bool changes_shared_state(const clang::FunctionDecl& function) {
  const llvm::StringRef name = plain_name(function);
  const auto kind = function.getOverloadedOperator();
  if (kind == clang::OO_Call) {
    return true;
  }
  if (is_torchs(function)) {
    const auto* method = dyn_cast<clang::CXXMethodDecl>(&function);
    const bool fills = kind == clang::OO_Equal
                           ? method && method->getRefQualifier() == clang::RQ_RValue
                           : clang::CXXOperatorCallExpr::isAssignmentOp(kind);
    return fills || name.ends_with("_") || name.ends_with("_out") || name.ends_with("_outf") ||
           name.starts_with("set") || name == "call" ||
           llvm::any_of(k_stateful_words, [&](const char* word) { return name.contains(word); });
  }
  if (outermost_namespace(function) == "pybind11") {
    return kind == clang::OO_Equal || name.contains("attr") || name == "append" ||
           name == "print" || name == "eval" || name == "exec";
  }
  if (!outermost_namespace(function).empty()) {
    return llvm::any_of(function.parameters(), [&](const clang::ParmVarDecl* parameter) {
      const clang::QualType type = parameter->getType();
      const clang::CXXRecordDecl* record = type.getNonReferenceType()->getAsCXXRecordDecl();
      const bool leads_to_data =
          (type->isPointerType() && !type->getPointeeType().isConstQualified()) ||
          (record && (record->isLambda() || plain_name(*record).contains("iterator")));
      return leads_to_data && !isa<clang::CXXConstructorDecl>(function) && !kind;
    });
  }
  if (is_cuda_query(function) || (function.hasBody() && !function.isInExternCContext())) {
    return false;
  }
  const clang::Builtin::Context& builtins = function.getASTContext().BuiltinInfo;
  const unsigned builtin = function.getBuiltinID();
  return !function.hasAttr<clang::ConstAttr>() && !function.hasAttr<clang::PureAttr>() &&
         !function.isConstexpr() && !isa<clang::CXXConstructorDecl>(function) &&
         !(builtin != 0 && (builtins.isConstWithoutErrnoAndExceptions(builtin) ||
                            builtins.isConstWithoutExceptions(builtin)));
}

// The variable, `this`, temporary or pointer's target that holds what an expression names.
const clang::Expr* holder_of(const clang::Expr& place) {
  const clang::Expr* bare = place.IgnoreParenCasts();
  const clang::Expr* outer = nullptr;
  if (const auto* member = dyn_cast<clang::MemberExpr>(bare)) {
    const bool is_own = isa<clang::CXXThisExpr>(member->getBase()->IgnoreParenCasts());
    outer = !member->isArrow() || is_own ? member->getBase() : nullptr;
  } else if (const auto* element = dyn_cast<clang::ArraySubscriptExpr>(bare)) {
    const clang::Expr* base = element->getBase()->IgnoreParenCasts();
    outer = base->getType()->isArrayType() ? base : nullptr;
  } else if (const auto* call = dyn_cast<clang::CallExpr>(bare); call && call->isGLValue()) {
    const clang::FunctionDecl* callee = call->getDirectCallee();
    const auto kind = callee ? callee->getOverloadedOperator() : clang::OO_Call;
    const bool leads_away = kind == clang::OO_Call || kind == clang::OO_Star;
    const auto* on_object = dyn_cast<clang::CXXMemberCallExpr>(call);
    if (!leads_away && on_object) {
      outer = on_object->getImplicitObjectArgument();
    } else if (!leads_away && call->getNumArgs() > 0 && (kind || callee->isInStdNamespace())) {
      outer = call->getArg(0);
    }
    outer = outer && outer->getType()->isPointerType() ? nullptr : outer;
  }
  return outer ? holder_of(*outer) : bare;
}

const clang::VarDecl* variable_named_by(const clang::Expr& expression) {
  const auto* name = dyn_cast<clang::DeclRefExpr>(&expression);
  if (const auto* binding = name ? dyn_cast<clang::BindingDecl>(name->getDecl()) : nullptr) {
    return llvm::dyn_cast_or_null<clang::VarDecl>(binding->getDecomposedDecl());
  }
  return name ? dyn_cast<clang::VarDecl>(name->getDecl()) : nullptr;
}

// C++17 gives these an order.
bool is_ordered_operator(clang::OverloadedOperatorKind kind) {
  return clang::CXXOperatorCallExpr::isAssignmentOp(kind) || kind == clang::OO_LessLess ||
         kind == clang::OO_GreaterGreater || kind == clang::OO_Subscript ||
         kind == clang::OO_AmpAmp || kind == clang::OO_PipePipe || kind == clang::OO_Comma;
}

}  // namespace

void OperandOrder::Effects::add(const Effects& other) {
  read.insert(other.read.begin(), other.read.end());
  written.insert(other.written.begin(), other.written.end());
  reads_shared |= other.reads_shared;
  writes_shared |= other.writes_shared;
  reads_alias |= other.reads_alias;
}

bool OperandOrder::Effects::disturbs(const Effects& other) const {
  return (writes_shared && (other.reads_shared || other.writes_shared)) ||
         llvm::any_of(written, [&](const clang::VarDecl* variable) {
           return other.reads_alias || other.read.contains(variable) ||
                  other.written.contains(variable);
         });
}

// What a caller can tell. One that has no body here, or calls itself, may do anything.
OperandOrder::Effects OperandOrder::effects_of(const clang::Decl& declaration) {
  const auto* function = dyn_cast<clang::FunctionDecl>(&declaration);
  const clang::Decl* defined = function ? function->getDefinition() : &declaration;
  const auto [known, is_new] =
      m_known.try_emplace(defined, Effects{.reads_shared = true, .writes_shared = true});
  if (function && (function->isTrivial() || (function->isDefaulted() && !function->hasBody()))) {
    return {};
  }
  if (!is_new || !defined) {
    return known->second;
  }
  const clang::Decl* caller = std::exchange(m_function, defined);
  Effects all;
  for (const clang::Stmt* code : code_of(*defined)) {
    all.add(effects_of(*code));
  }
  m_function = caller;
  const auto is_its_own = [&](const clang::VarDecl* variable) {
    return variable->getDeclContext() == dyn_cast<clang::DeclContext>(defined);
  };
  std::erase_if(all.read, is_its_own);
  std::erase_if(all.written, is_its_own);
  m_escaped.insert(all.written.begin(), all.written.end());  // A lambda has captured them.
  return known->second = all;
}

void OperandOrder::add_read(const clang::VarDecl& variable, Effects& effects) const {
  const clang::QualType type = variable.getType();
  const bool is_like_stderr = type->isPointerType() && !m_scope.is_users(variable.getLocation());
  if (type.isConstQualified() || is_like_stderr) {
    return;
  }
  effects.read.insert(&variable);
  effects.reads_alias |= type->isLValueReferenceType() && !isa<clang::ParmVarDecl>(variable);
  effects.reads_shared |=
      !variable.hasLocalStorage() || type->isLValueReferenceType() || m_escaped.contains(&variable);
}

void OperandOrder::add_write(const clang::Expr& target, Effects& effects, bool is_moved) {
  const clang::Expr* holder = holder_of(target);
  if (const clang::VarDecl* variable = variable_named_by(*holder)) {
    effects.written.insert(variable);
    effects.writes_shared |=
        !variable->hasLocalStorage() || (variable->getType()->isReferenceType() && !is_moved);
  } else if (isa<clang::CXXThisExpr>(holder)) {
    effects.writes_shared |= !isa<clang::CXXConstructorDecl>(m_function);
  } else {
    effects.writes_shared |= holder->isGLValue() || holder->getType()->isPointerType();
  }
}

void OperandOrder::note_escape(const clang::Expr& place) {
  if (const clang::VarDecl* variable = variable_named_by(*holder_of(place))) {
    m_escaped.insert(variable);
  }
}

OperandOrder::Effects OperandOrder::effects_of_operands(const clang::Stmt& whole,
                                                        llvm::ArrayRef<const clang::Expr*> operands,
                                                        bool are_ordered) {
  Effects all;
  Effects bound;  // A variable that is bound to a reference is read only by the callee.
  for (const clang::Expr* operand : operands) {
    const Effects own = effects_of(*operand);
    const clang::Expr* bare = operand->IgnoreParenNoopCasts(m_function->getASTContext());
    if (operand->isGLValue() && isa<clang::DeclRefExpr>(bare)) {
      bound.add(own);
      continue;
    }
    if (!are_ordered && (own.disturbs(all) || all.disturbs(own))) {
      m_scope.refuse(whole.getBeginLoc(), "the order of these operands may matter");
    }
    all.add(own);
  }
  all.add(bound);
  return all;
}

void OperandOrder::add_callee(const clang::FunctionDecl& callee,
                              llvm::ArrayRef<const clang::Expr*> arguments, Effects& effects) {
  const bool is_users = m_scope.is_users(place_of(callee));
  if (is_move(callee)) {
    add_write(*arguments[0], effects, true);
    return;
  }
  for (const auto [argument, parameter] : llvm::zip(arguments, callee.parameters())) {
    const clang::QualType type = parameter->getType();
    if (type->isLValueReferenceType() && !type->getPointeeType().isConstQualified() &&
        !type->getPointeeType()->isFunctionType() && (is_users || !is_accessor(callee))) {
      add_write(*argument, effects);
      note_escape(*argument);
    } else if (is_cuda_query(callee) && type->isPointerType()) {
      const auto* address = dyn_cast<clang::UnaryOperator>(argument->IgnoreParenCasts());
      const bool is_named = address && address->getOpcode() == clang::UO_AddrOf;
      is_named ? add_write(*address->getSubExpr(), effects) : void(effects.writes_shared = true);
    }
  }
  if (is_users) {
    effects.add(effects_of(callee));
    return;
  }
  effects.writes_shared |= changes_shared_state(callee);
  const auto* constructor = dyn_cast<clang::CXXConstructorDecl>(&callee);
  effects.reads_shared |=
      !constructor || (!constructor->isCopyOrMoveConstructor() && !effects.read.empty());
}

OperandOrder::Effects OperandOrder::effects_of_call(const clang::CallExpr& call) {
  const clang::FunctionDecl* callee = call.getDirectCallee();
  const auto* method = llvm::dyn_cast_or_null<clang::CXXMethodDecl>(callee);
  const auto* as_operator = dyn_cast<clang::CXXOperatorCallExpr>(&call);
  llvm::ArrayRef<const clang::Expr*> arguments(call.getArgs(), call.getNumArgs());
  Effects effects = effects_of_operands(
      call, arguments, as_operator && is_ordered_operator(as_operator->getOperator()));
  effects.add(effects_of(*call.getCallee()));
  if (!callee || (method && method->isVirtual() && !method->isConst()) ||
      (method && method->isVirtual() && m_scope.is_users(place_of(*method)))) {
    effects.reads_shared = effects.writes_shared = true;
    return effects;
  }
  const clang::Expr* object = nullptr;
  if (method && as_operator) {
    object = arguments.front();
    arguments = arguments.drop_front();
  } else if (const auto* on_object = dyn_cast<clang::CXXMemberCallExpr>(&call)) {
    object = on_object->getImplicitObjectArgument();
  }
  // The body of one of the user's tells by itself what it writes.
  if (object && !method->isConst() && !is_accessor(*method) &&
      !m_scope.is_users(place_of(*method))) {
    add_write(*object, effects);
    effects.writes_shared |= object->getType()->isPointerType();
  } else if (object && !method->isConst() && !is_accessor(*method)) {
    note_escape(*object);
  }
  add_callee(*callee, arguments, effects);
  return effects;
}

OperandOrder::Effects OperandOrder::effects_of(const clang::Stmt& statement) {
  if (const auto* call = dyn_cast<clang::CallExpr>(&statement)) {
    return effects_of_call(*call);
  }
  if (const auto* made = dyn_cast<clang::CXXConstructExpr>(&statement)) {
    const llvm::ArrayRef<const clang::Expr*> arguments(made->getArgs(), made->getNumArgs());
    Effects effects = effects_of_operands(statement, arguments, made->isListInitialization());
    add_callee(*made->getConstructor(), arguments, effects);
    return effects;
  }
  if (const auto* binary = dyn_cast<clang::BinaryOperator>(&statement)) {
    Effects effects = effects_of_operands(
        statement, {binary->getLHS(), binary->getRHS()},
        is_ordered_operator(clang::BinaryOperator::getOverloadedOperator(binary->getOpcode())));
    if (binary->isAssignmentOp()) {
      add_write(*binary->getLHS(), effects);
    }
    return effects;
  }
  Effects effects;
  for (const clang::Stmt* part : parts_of(statement)) {
    const Effects of_part = effects_of(*part);
    effects.add(isa<clang::IfStmt>(statement) && ends_in_failure(*part) ? Effects{} : of_part);
  }
  const auto* unary = dyn_cast<clang::UnaryOperator>(&statement);
  const auto* member = dyn_cast<clang::MemberExpr>(&statement);
  const auto* element = dyn_cast<clang::ArraySubscriptExpr>(&statement);
  if (unary && unary->isIncrementDecrementOp()) {
    add_write(*unary->getSubExpr(), effects);
  } else if (unary && unary->getOpcode() == clang::UO_AddrOf) {
    note_escape(*unary->getSubExpr());
  } else if ((unary && unary->getOpcode() == clang::UO_Deref) ||
             (element && holder_of(*element) == element)) {
    effects.reads_shared = effects.reads_alias = true;
  } else if (member && member->isArrow()) {
    effects.reads_shared = true;
  } else if (const auto* name = dyn_cast<clang::DeclRefExpr>(&statement)) {
    if (const clang::VarDecl* variable = variable_named_by(*name)) {
      add_read(*variable, effects);
    }
  } else if (const auto* lambda = dyn_cast<clang::LambdaExpr>(&statement)) {
    for (const clang::Expr* captured : lambda->capture_inits()) {
      if (captured && captured->isGLValue()) {
        note_escape(*captured);
      }
    }
  } else if (const auto* declared = dyn_cast<clang::DeclStmt>(&statement)) {
    for (const clang::Decl* each : declared->decls()) {
      const auto* variable = dyn_cast<clang::VarDecl>(each);
      if (variable && variable->getType()->isReferenceType() && variable->hasInit()) {
        note_escape(*variable->getInit());
      }
    }
  }
  return effects;
}

}  // namespace opkiln::daemon
