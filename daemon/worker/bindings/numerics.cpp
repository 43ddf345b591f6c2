#include "daemon/worker/bindings/numerics.hpp"

#include <clang/AST/ASTContext.h>
#include <clang/AST/StmtCXX.h>

#include "daemon/worker/bindings/syntax.hpp"

namespace opkiln::daemon {
namespace {

// IEEE 754 leaves these one result. Compilers work others out ahead, each in its own way.
constexpr std::array k_exact_functions{
    "floor", "ceil",  "trunc",  "round",    "lround", "llround", "rint",    "lrint",    "nearbyint",
    "sqrt",  "abs",   "fabs",   "fmin",     "fmax",   "min",     "max",     "fmod",     "copysign",
    "ldexp", "frexp", "isnan",  "isfinite", "isinf",  "nan",     "clamp",   "huge_val", "inf",
    "stod",  "stof",  "strtod", "atof",     "expect", "lowest",  "epsilon", "infinity"};

bool is_exact(const clang::CallExpr& call, llvm::StringRef name) {
  name.consume_front("__builtin_");
  // As in floor(log2(count)).
  const bool counts_bits = name == "log2" && call.getNumArgs() == 1 &&
                           call.getArg(0)->IgnoreParenImpCasts()->getType()->isIntegerType();
  return counts_bits || llvm::is_contained(k_exact_functions, name) ||
         (name.ends_with("f") && llvm::is_contained(k_exact_functions, name.drop_back()));
}

bool is_named(clang::QualType type, std::initializer_list<llvm::StringRef> starts) {
  const clang::CXXRecordDecl* record = type->getAsCXXRecordDecl();
  return record && llvm::any_of(starts, [&](llvm::StringRef start) {
           return plain_name(*record).starts_with(start);
         });
}

bool is_number(clang::QualType type) {
  return (type->isArithmeticType() && !type->isAnyCharacterType() && !type->isEnumeralType()) ||
         type->isSpecificBuiltinType(clang::BuiltinType::UChar) ||
         is_named(type, {"Half", "BFloat16", "Float8", "complex"});
}

class NumericalCode {
 public:
  NumericalCode(SourceScope& scope, bool is_users) : m_scope(scope), m_is_users(is_users) {}

  void visit(const clang::Stmt& statement, bool is_in_loop) {
    if (const auto* expression = llvm::dyn_cast<clang::Expr>(&statement)) {
      if (const char* what = numerical_use(*expression, is_in_loop)) {
        m_scope.refuse(statement.getBeginLoc(), std::string("it is numerical code, with ") + what);
      }
    } else if (m_is_users && llvm::isa<clang::AsmStmt>(statement)) {
      m_scope.refuse(statement.getBeginLoc(), "it has assembly");
    }
    // do { } while (0) is how macros are written.
    const auto* repeated = llvm::dyn_cast<clang::DoStmt>(&statement);
    is_in_loop |= llvm::isa<clang::ForStmt, clang::WhileStmt, clang::CXXForRangeStmt>(statement) ||
                  (repeated && !llvm::isa<clang::IntegerLiteral, clang::CXXBoolLiteralExpr>(
                                   repeated->getCond()->IgnoreParenImpCasts()));
    for (const clang::Stmt* part : parts_of(statement)) {
      visit(*part, is_in_loop);
    }
  }

 private:
  const char* numerical_use(const clang::Expr& expression, bool is_in_loop) {
    const clang::QualType type = expression.getType();
    if (type.isNull()) {
      return nullptr;
    }
    const auto* binary = llvm::dyn_cast<clang::BinaryOperator>(&expression);
    const bool computes = binary && type->isFloatingType() &&
                          (binary->isAdditiveOp() || binary->isMultiplicativeOp() ||
                           binary->isCompoundAssignmentOp());
    // A vector's elements are not told from other values, but for those that a loop stores.
    const bool accumulates = computes && (!m_is_users || binary->isCompoundAssignmentOp());
    const bool stores = m_is_users && binary && binary->isAssignmentOp() &&
                        type->isFloatingType() &&
                        !llvm::isa<clang::DeclRefExpr>(binary->getLHS()->IgnoreParens());
    if (is_in_loop && (accumulates || stores)) {
      return "floating-point arithmetic in a loop";
    }
    if (!m_is_users) {
      return nullptr;
    }
    if (type->isVectorType()) {
      return "SIMD";
    }
    if (computes && !type->isSpecificBuiltinType(clang::BuiltinType::Float) &&
        !type->isSpecificBuiltinType(clang::BuiltinType::Double)) {
      return "arithmetic on other types than float and double";
    }
    m_computes |= computes;
    const bool is_element = is_element_in_memory(expression);
    m_has_elements |= is_element;
    if ((is_element && is_in_loop) || (m_computes && m_has_elements)) {
      return "work on an array's elements";
    }
    const auto* call = llvm::dyn_cast<clang::CallExpr>(&expression);
    return call && call->getDirectCallee() ? numerical_call(*call, *call->getDirectCallee())
                                           : nullptr;
  }

  const char* numerical_call(const clang::CallExpr& call, const clang::FunctionDecl& callee) {
    const llvm::StringRef name = plain_name(callee);
    const llvm::StringRef space = outermost_namespace(callee);
    if (name.starts_with("_mm") || name.starts_with("__builtin_ia32")) {
      return "SIMD";
    }
    if (name.starts_with("omp_")) {
      return "OpenMP";
    }
    if (is_named(call.getType(), {"complex"}) && !is_torchs(callee)) {
      return "complex arithmetic";
    }
    const bool is_mathematics =
        call.isPRValue() && call.getType()->isFloatingType() && (space.empty() || space == "std") &&
        call.getNumArgs() > 0 && call.getArg(0)->getType()->isArithmeticType() &&
        !llvm::isa<clang::CXXMethodDecl>(callee) && !m_scope.is_users(place_of(callee));
    return is_mathematics && !is_exact(call, name) ? "a function whose last bit may differ"
                                                   : nullptr;
  }

  static bool is_element_in_memory(const clang::Expr& expression) {
    if (!expression.isGLValue() || !is_number(expression.getType())) {
      return false;
    }
    if (const auto* element = llvm::dyn_cast<clang::ArraySubscriptExpr>(&expression)) {
      return !element->getBase()->IgnoreParenImpCasts()->getType()->isArrayType();
    }
    if (const auto* call = llvm::dyn_cast<clang::CXXOperatorCallExpr>(&expression)) {
      return is_named(call->getArg(0)->getType(),
                      {"TensorAccessor", "GenericPackedTensorAccessor", "unchecked_"});
    }
    // A range-based loop over sizes reads them through a pointer that the compiler has declared.
    const auto* unary = llvm::dyn_cast<clang::UnaryOperator>(&expression);
    if (!unary || unary->getOpcode() != clang::UO_Deref) {
      return false;
    }
    const auto* name = llvm::dyn_cast<clang::DeclRefExpr>(unary->getSubExpr()->IgnoreImpCasts());
    return !name || !name->getDecl()->isImplicit();
  }

  SourceScope& m_scope;
  bool m_is_users;
  bool m_computes = false;
  bool m_has_elements = false;
};

}  // namespace

void refuse_numerical_code(const clang::Decl& declaration, SourceScope& scope) {
  const auto* function = llvm::dyn_cast<clang::FunctionDecl>(&declaration);
  const llvm::StringRef name = function ? plain_name(*function) : "";
  if (is_torchs(declaration) &&
      (name == "parallel_for" || name == "parallel_reduce" || name == "invoke_parallel")) {
    scope.refuse(function->getPointOfInstantiation(), "it is numerical code, with parallel_for");
  }
  if (function && outermost_namespace(*function) == "at" &&
      llvm::StringRef(function->getQualifiedNameAsString()).starts_with("at::vec::")) {
    scope.refuse(function->getLocation(), "it is numerical code, with SIMD");
  }
  const bool is_users = scope.is_users(place_of(declaration));
  if (is_users || (function && function->isTemplateInstantiation())) {
    NumericalCode code(scope, is_users);
    for (const clang::Stmt* part : code_of(declaration)) {
      code.visit(*part, false);
    }
  }
}

}  // namespace opkiln::daemon
