// PTX as it is written. Names point into its text.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tests/simulator/ptx/lexer.hpp"

namespace simulator::ptx {

enum class Kind : u8 { bits, natural, integer, real, bfloat, e4m3, e5m2, tf32, predicate };

struct Type {
  Kind kind;
  u8 bits;       // Of one element.
  u8 count = 1;  // 2 for f16x2.

  u32 size() const { return bits * count / 8; }
  bool is_signed() const { return kind == Kind::integer; }
  bool is_whole() const { return kind <= Kind::integer; }
  bool operator==(const Type&) const = default;
};

constexpr Type k_pred{Kind::predicate, 1};
constexpr Type k_u16{Kind::natural, 16};
constexpr Type k_u32{Kind::natural, 32};
constexpr Type k_u64{Kind::natural, 64};
constexpr Type k_s32{Kind::integer, 32};
constexpr Type k_f32{Kind::real, 32};
constexpr Type k_f64{Kind::real, 64};

// For a name such as "f16x2".
std::optional<Type> type_named(std::string_view name);

enum class Space : u8 { generic, global, shared, local, param };

// An operand, or an element of an initialiser.
struct Term {
  enum class Form : u8 { integer, f32, f64, name, list };

  Form form = Form::integer;
  u64 value = 0;  // A number's bits, or what is added to a name.
  std::string_view name;
  bool is_negated = false;
  std::vector<Term> items;  // Of {a, b}, (a, b) or p|q.

  bool is_list() const { return form == Form::list; }
  // A number, as an operand of that type.
  u64 bits_as(Type type) const;
};

struct Variable {
  std::string_view name;
  Space space = Space::global;  // Constants are global too.
  Type type = k_u32;
  u32 alignment = 1;
  u64 size = 0;  // 0 for dynamic shared memory.
  std::vector<Term> initial;
};

struct Function {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  u32 max_threads = 1024;
  std::optional<Dim3> cluster;
  std::optional<Lexer> body;  // It is read only if a launch needs it.
};

struct Module {
  int version = 0;     // 87 for 8.7.
  std::string target;  // "90a".
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, Function> functions;
  std::map<u64, std::string_view> files;
};

struct SourceLine {
  u32 file = 0;
  u32 line = 0;
};

struct Statement {
  std::string_view opcode;
  std::optional<Term> guard;
  std::vector<Term> operands;
  u32 scope = 0;
  u32 line = 0;
  SourceLine source;
  SourceLine inlined_at;
};

// What one pair of braces declares.
struct Scope {
  u32 parent = 0;
  std::map<std::string_view, Type> registers;
  std::map<std::string_view, Type> numbered_registers;  // By their prefix.
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, u32> labels;  // The index of the statement after each.
  std::map<std::string_view, std::vector<Term>> branch_tables;
};

struct Body {
  std::vector<Scope> scopes;  // The first is the function's own.
  std::vector<Statement> statements;
};

Module parse_module(std::string_view text);
Body parse_body(const Function& function);

}  // namespace simulator::ptx
