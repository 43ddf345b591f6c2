// What stands inside a function.
#include "tests/simulator/ptx/terms.hpp"

namespace simulator::ptx {
namespace {

class BodyParser {
 public:
  explicit BodyParser(const Lexer& lexer) : m_lexer(lexer) {}

  Body parse() && {
    m_lexer.expect("{");
    m_body.scopes.emplace_back();
    while (m_scope != 0 || m_lexer.peek() != "}") {
      parse_item();
    }
    return std::move(m_body);
  }

 private:
  Scope& scope() { return m_body.scopes[m_scope]; }

  void parse_item() {
    if (m_lexer.accept("{")) {
      m_body.scopes.push_back({.parent = m_scope});
      m_scope = m_body.scopes.size() - 1;
    } else if (m_lexer.accept("}")) {
      m_scope = scope().parent;
    } else if (m_lexer.accept(".reg")) {
      parse_registers();
    } else if (m_lexer.accept(".loc")) {
      parse_location();
    } else if (m_lexer.accept(".pragma")) {
      m_lexer.skip_past(";");
    } else if (space_declared_by(m_lexer.peek())) {
      const Variable variable = parse_variable(m_lexer);
      scope().variables[variable.name] = variable;
      m_lexer.expect(";");
    } else if (!m_lexer.accept(";")) {
      parse_statement_or_label();
    }
  }

  void parse_registers() {
    const std::optional<Type> type = type_named(m_lexer.peek().substr(1));
    if (!type) {
      m_lexer.reject();
    }
    m_lexer.next();
    do {
      const std::string_view name = m_lexer.next();
      if (m_lexer.accept("<")) {
        m_lexer.skip_past(">");
        scope().numbered_registers.emplace(name, *type);
      } else {
        scope().registers.emplace(name, *type);
      }
    } while (m_lexer.accept(","));
    m_lexer.expect(";");
  }

  SourceLine parse_source_line() {
    const SourceLine source{static_cast<u32>(m_lexer.integer()),
                            static_cast<u32>(m_lexer.integer())};
    m_lexer.integer();
    return source;
  }

  void parse_location() {
    m_source = parse_source_line();
    m_inlined_at = {};
    if (m_lexer.accept(",")) {
      m_lexer.skip_past("inlined_at");
      m_inlined_at = parse_source_line();
    }
  }

  void parse_statement_or_label() {
    Statement statement{
        .scope = m_scope, .line = m_lexer.line(), .source = m_source, .inlined_at = m_inlined_at};
    if (m_lexer.accept("@")) {
      statement.guard = parse_term(m_lexer);
    }
    statement.opcode = m_lexer.next();
    if (!m_lexer.accept(":")) {
      statement.operands = parse_terms(m_lexer, ";");
      m_body.statements.push_back(std::move(statement));
    } else if (m_lexer.accept(".branchtargets")) {
      scope().branch_tables[statement.opcode] = parse_terms(m_lexer, ";");
    } else if (m_lexer.accept(".callprototype") || m_lexer.accept(".calltargets")) {
      m_lexer.skip_past(";");
    } else {
      scope().labels[statement.opcode] = m_body.statements.size();
    }
  }

  Lexer m_lexer;
  Body m_body;
  u32 m_scope = 0;
  SourceLine m_source;
  SourceLine m_inlined_at;
};

}  // namespace

Body parse_body(const Function& function) { return BodyParser(function.body.value()).parse(); }

}  // namespace simulator::ptx
