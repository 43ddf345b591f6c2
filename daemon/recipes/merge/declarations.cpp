#include "daemon/recipes/merge/declarations.hpp"

namespace opkiln::daemon {
namespace {

// Words whose brackets hold no parameters.
constexpr std::string_view k_bracketed_words =
    " __attribute__ __attribute alignas _Alignas __declspec decltype __decltype __typeof__ "
    "__typeof "
    "typeof noexcept throw asm __asm __asm__ explicit sizeof __underlying_type ";

class Cursor {
 public:
  explicit Cursor(Tokens tokens) : m_tokens(tokens) {}

  size_t at = 0;

  bool is_at_end() const { return at >= m_tokens.size(); }
  const Token& token(size_t ahead = 0) const {
    static const Token end{.kind = Token::punctuation};
    return at + ahead < m_tokens.size() ? m_tokens[at + ahead] : end;
  }
  std::string_view text(size_t ahead = 0) const { return token(ahead).text; }
  bool is_word(size_t ahead = 0) const { return token(ahead).kind == Token::word; }
  bool is_opening() const { return text() == "(" || text() == "[" || text() == "{"; }
  bool is_closing() const { return text() == ")" || text() == "]" || text() == "}"; }
  bool take(std::string_view wanted) { return text() == wanted && (++at, true); }
  Tokens since(size_t start) const { return m_tokens.subspan(start, at - start); }

  // Returns what the brackets hold.
  Tokens skip_brackets() {
    const size_t start = at;
    int depth = 0;
    do {
      if (is_at_end()) {
        fail<Unmergeable>("a header is included within a declaration");
      }
      depth += token().kind != Token::punctuation ? 0 : is_opening() ? 1 : is_closing() ? -1 : 0;
      ++at;
    } while (depth > 0);
    return at - start < 2 ? Tokens() : m_tokens.subspan(start + 1, at - start - 2);
  }

  // Only if it is at a list of template arguments. One "<" in there may be a comparison.
  std::optional<Tokens> skip_angles() {
    const size_t start = at;
    for (int comparison = 0; text() == "<" && comparison < 12; ++comparison, at = start) {
      if (finds_end_of_angles(comparison)) {
        return m_tokens.subspan(start + 1, at - start - 2);
      }
    }
    return std::nullopt;
  }

  // A token, a pair of brackets, or a name with its template arguments.
  void skip_item() {
    if (is_opening()) {
      skip_brackets();
    } else if (const bool was_word = is_word(); ++at, was_word) {
      skip_angles();
    }
  }

  void skip_until(std::string_view stops) {
    while (!is_at_end() && !is_closing() && !is_one_of(text(), stops)) {
      skip_item();
    }
  }

  void skip_pragmas() {
    while (token().kind == Token::pragma_start) {
      while (!is_at_end() && !take("\n")) {
        ++at;
      }
    }
  }

  bool skip_attribute() {
    const size_t start = at;
    if (text() == "[" && text(1) == "[") {
      skip_brackets();
    } else if (is_word() && text(1) == "(" && is_one_of(text(), k_bracketed_words)) {
      ++at;
      skip_brackets();
    }
    skip_pragmas();
    return at != start;
  }

  // What follows `requires`.
  void skip_constraint() {
    do {
      if (take("requires") && text() == "(") {
        skip_brackets();
      }
      take("::");
      do {
        take("template");
        skip_item();
      } while (take("::"));
    } while (take("&&") || take("||"));
  }

 private:
  bool finds_end_of_angles(int comparison) {
    int opened = 0;
    bool follows_word = false;
    ++at;
    for (int depth = 1; depth > 0;) {
      const bool is_block = text() == "{";
      if (is_at_end() || is_closing() || text() == ";") {
        return false;
      }
      depth += text() == "<" && follows_word && ++opened != comparison ? 1 : text() == ">" ? -1 : 0;
      follows_word = is_word();
      is_opening() ? void(skip_brackets()) : void(++at);
      if (is_block && token().kind != Token::punctuation) {
        return false;  // That was a function's body.
      }
    }
    return true;
  }

  Tokens m_tokens;
};

class DeclarationReader {
 public:
  explicit DeclarationReader(Cursor& cursor) : m_in(cursor), m_start(cursor.at) {}

  Declaration read() {
    const bool is_instantiation = m_in.text(m_in.text() == "extern" ? 1 : 0) == "template" &&
                                  m_in.text(m_in.text() == "extern" ? 2 : 1) != "<";
    while (!m_is_done && !m_in.is_at_end() && !m_in.is_closing()) {
      read_next();
    }
    if (!m_is_done) {
      fail<Unmergeable>("a header is included within a declaration, or one cannot be read");
    }
    m_found.tokens = m_in.since(m_start);
    const bool lacks_name = m_found.names.empty() && m_found.kind != Declaration::assertion &&
                            m_found.kind != Declaration::using_directive;
    if (m_is_doubtful || lacks_name || std::ranges::any_of(m_found.names, is_type_keyword)) {
      m_found.kind = Declaration::unknown;
    } else if (is_instantiation) {
      m_found.kind = Declaration::instantiation;
    } else if (m_is_typedef && m_found.kind != Declaration::type) {
      m_found.kind = Declaration::alias;
    }
    return std::move(m_found);
  }

 private:
  void read_next() {
    if (m_in.skip_attribute()) {
      return;
    }
    if (m_in.is_word()) {
      read_word();
    } else if (m_in.text() == "(") {
      read_parentheses();
    } else if (m_in.text() == "=" || m_in.text() == "{") {
      m_found.has_body = true;
      m_in.skip_until(m_found.is_template ? " ; " : " ; , ");
    } else if (m_in.text() == "," || m_in.text() == ";") {
      m_is_done = m_in.text() == ";";
      if (!m_name.empty()) {
        const bool is_typedef_of_type = m_is_typedef && m_found.kind == Declaration::type;
        declare(is_typedef_of_type ? Declaration::type : Declaration::variable);
      }
      ++m_in.at;
    } else {
      m_in.skip_item();
    }
  }

  void read_word() {
    const std::string_view word = m_in.text();
    if (word == "template" && m_in.text(1) == "<") {
      ++m_in.at;
      const std::optional<Tokens> parameters = m_in.skip_angles();
      m_is_doubtful |= !parameters;
      (parameters && parameters->empty() ? m_found.is_specialization : m_found.is_template) = true;
    } else if (m_in.take("requires")) {
      m_in.skip_constraint();
    } else if (m_in.take("typedef")) {
      m_is_typedef = true;
    } else if (word == "static_assert" || word == "_Static_assert") {
      finish_as(Declaration::assertion);
    } else if (word == "using" || word == "namespace") {
      read_using();
    } else if (word == "struct" || word == "class" || word == "union" || word == "enum") {
      read_class();
    } else if (word == "const" || word == "volatile" || word.starts_with("__restrict")) {
      ++m_in.at;
    } else {
      read_name();
    }
  }

  // Of "A<int>::B::f<2>", it keeps B, f and the 2.
  void read_name() {
    m_name_start = m_in.at;
    m_name = {};
    do {
      m_in.take("template");
      m_in.take("~");
      if (!m_in.is_word()) {
        return;
      }
      m_qualifier = std::exchange(m_name, m_in.text());
      ++m_in.at;
      if (m_name == "operator") {
        m_in.at += m_in.text() == "(" ? 2 : 0;
        while (!m_in.is_at_end() && m_in.text() != "(" && m_in.text() != ";") {
          m_in.is_word() ? m_in.skip_item() : void(++m_in.at);
        }
      }
      m_arguments = m_in.skip_angles();
      m_is_doubtful |= m_in.text() == "<";
    } while (!is_type_keyword(m_name) && m_in.take("::"));
  }

  void declare(Declaration::Kind kind) {
    if (m_found.names.empty() || m_found.kind != kind) {
      m_found.qualifier = m_qualifier;
      m_found.head = m_in.since(m_start).first(std::max(m_name_start, m_start) - m_start);
      m_found.parameters = m_arguments.value_or(Tokens());
      m_found.is_specialization |= m_arguments.has_value();
    }
    m_is_doubtful |= m_found.kind == Declaration::function;
    m_found.kind = kind;
    m_found.names.push_back(std::exchange(m_name, {}));
  }

  void finish_as(Declaration::Kind kind) {
    m_found.kind = kind;
    while (!m_in.is_at_end() && !m_in.is_closing() && m_in.text() != ";") {
      m_in.is_opening() ? void(m_in.skip_brackets()) : void(++m_in.at);
    }
    m_is_done = m_in.take(";");
  }

  void read_using() {
    ++m_in.at;
    if (m_in.text() == "namespace" || m_in.text() == "enum") {
      finish_as(Declaration::using_directive);
      return;
    }
    m_in.take("typename");
    m_in.take("::");
    read_name();
    m_found.names.push_back(m_name);
    while (m_in.skip_attribute()) {
    }
    m_is_doubtful |= m_in.text() != "=" && m_in.text() != ";";
    finish_as(m_in.text() == "=" ? Declaration::alias : Declaration::using_declaration);
  }

  void read_class() {
    const bool is_enum = m_in.text() == "enum";
    ++m_in.at;
    const bool is_plain_enum = is_enum && !m_in.take("class") && !m_in.take("struct");
    while (m_in.skip_attribute()) {
    }
    m_in.take("::");
    read_name();
    m_in.take("final");
    if (m_in.text() != "{" && m_in.text() != ":" && m_in.text() != ";") {
      return;  // It only names the type.
    }
    if (!m_name.empty()) {
      declare(Declaration::type);
    }
    m_found.kind = Declaration::type;
    m_in.skip_until(" { ; ");
    if (m_in.text() == "{") {
      m_found.has_body = true;
      for (Cursor body(m_in.skip_brackets()); is_plain_enum && !body.is_at_end(); ++body.at) {
        body.skip_pragmas();
        m_found.names.push_back(body.text());
        body.skip_until(" , ");
      }
    }
  }

  void read_parentheses() {
    const bool wraps_name = m_in.is_word(1) && m_in.text(2) == ")" && m_in.text(3) == "(";
    const bool wraps_pointer = m_in.text(1) == "*" || m_in.text(1) == "&";
    const size_t start = m_in.at;
    const Tokens within = m_in.skip_brackets();
    if (wraps_name || (wraps_pointer && m_in.is_opening() && m_in.text() != "{")) {
      const auto name = std::ranges::find_if(
          within, [](auto& it) { return it.kind == Token::word && !is_type_keyword(it.text); });
      m_name = name == within.end() ? "" : name->text;
      m_name_start = start;
      m_qualifier = {};
      m_arguments.reset();
      if (wraps_pointer) {
        m_in.skip_brackets();
      }
      return;
    }
    m_is_doubtful |= m_name.empty() || !m_found.names.empty();
    declare(Declaration::function);
    m_found.parameters = within;
    read_rest_of_function();
  }

  void read_rest_of_function() {
    m_in.skip_until(" { ; = : , requires ");
    if (m_in.take("requires")) {
      m_in.skip_constraint();
      m_in.skip_until(" { ; = : ");
    }
    for (bool more = m_in.take(":"); more; more = m_in.take(",")) {
      m_in.skip_until(" ( { ");
      m_in.skip_brackets();
      m_in.take("...");
    }
    m_found.has_body = m_in.text() == "{" || m_in.text() == "=";
    if (m_in.text() != "{") {
      m_is_doubtful |= m_in.text() == ",";
      finish_as(Declaration::function);
      return;
    }
    m_in.skip_brackets();
    while (m_in.take("catch")) {
      m_in.skip_brackets();
      m_in.skip_brackets();
    }
    m_is_done = true;
  }

  Cursor& m_in;
  size_t m_start;
  Declaration m_found;
  std::string_view m_name;  // The latest, which may yet turn out to be a type's.
  std::string_view m_qualifier;
  std::optional<Tokens> m_arguments;
  size_t m_name_start = 0;
  bool m_is_typedef = false;
  bool m_is_doubtful = false;
  bool m_is_done = false;
};

// If the cursor is at the start of a namespace or of `extern "C" {`, and then it moves into that.
std::optional<Scope> enter_scope(Cursor& in, Scope scope,
                                 std::set<std::string>& inline_namespaces) {
  const size_t start = in.at;
  if (in.text() == "extern" && in.token(1).kind == Token::literal && in.text(2) == "{") {
    scope.has_c_linkage = in.text(1) == "\"C\"";
    in.at += 2;
  } else if (bool is_inline = in.take("inline"); in.take("namespace")) {
    bool has_name = false;
    while (!in.is_at_end() && in.text() != "{" && in.text() != "=") {
      if (!in.skip_attribute()) {
        has_name |= in.is_word();
        if (const std::string name(in.text()); is_inline) {
          inline_namespaces.insert(name);
        } else if (in.is_word() && name != "inline" && !inline_namespaces.contains(name)) {
          scope.namespaces.push_back(name);
        }
        is_inline = in.text() == "inline";
        ++in.at;
      }
    }
    scope.is_unnamed |= !has_name;
  }
  if (in.at == start || !in.take("{")) {
    in.at = start;
    return std::nullopt;
  }
  for (const Token& token : in.since(start)) {
    scope.opening.append(token.text).append(" ");
  }
  scope.closing += "}";
  return scope;
}

}  // namespace

bool is_type_keyword(std::string_view word) {
  return is_one_of(word,
                   " void bool char short int long signed unsigned float double auto const "
                   "volatile ");
}

bool Declaration::is(std::string_view specifier) const {
  const bool is_attribute = is_one_of(specifier, " device host global constant shared managed ");
  for (size_t index = 0; index < head.size(); ++index) {
    if (head[index].text == specifier &&
        (!is_attribute || (index >= 3 && head[index - 3].text == "__attribute__"))) {
      return true;
    }
  }
  return false;
}

std::vector<Declaration> split_declarations(Tokens tokens,
                                            std::set<std::string>& inline_namespaces) {
  std::vector<Declaration> declarations;
  std::vector<std::shared_ptr<const Scope>> scopes{std::make_shared<Scope>()};
  for (Cursor in(tokens); !in.is_at_end();) {
    const size_t start = in.at;
    in.skip_pragmas();
    const Tokens pragmas = in.since(start);
    if (in.is_at_end() || in.take(";")) {
      continue;
    }
    if (scopes.size() > 1 && in.take("}")) {
      scopes.pop_back();
    } else if (auto inner = is_one_of(in.text(), " extern inline namespace ")
                                ? enter_scope(in, *scopes.back(), inline_namespaces)
                                : std::nullopt) {
      scopes.push_back(std::make_shared<Scope>(std::move(*inner)));
    } else {
      declarations.push_back(DeclarationReader(in).read());
      declarations.back().scope = scopes.back();
      declarations.back().pragmas = pragmas;
    }
  }
  if (scopes.size() > 1) {
    fail<Unmergeable>("a header is included within a namespace");
  }
  return declarations;
}

std::vector<Parameter> split_parameters(Tokens parameters) {
  std::vector<Parameter> found;
  for (Cursor in(parameters); !in.is_at_end(); ++in.at) {
    const size_t start = in.at;
    in.skip_until(" , = ");
    Parameter parameter{in.since(start), false, in.text() == "="};
    if (const Tokens all = parameter.type; all.size() > 1) {
      const Token& before = all[all.size() - 2];
      const auto names_type = [](const Token& token) {
        return token.kind == Token::word &&
               !is_one_of(token.text, " const volatile struct class enum typename new ");
      };
      parameter.is_named =
          all.back().kind == Token::word && !is_type_keyword(all.back().text) &&
          (before.kind == Token::word || is_one_of(before.text, " > * & && ... ")) &&
          std::ranges::any_of(all.first(all.size() - 1), names_type);
      parameter.type = all.first(all.size() - (parameter.is_named ? 1 : 0));
    }
    found.push_back(parameter);
    in.skip_until(" , ");
  }
  return found;
}

}  // namespace opkiln::daemon
