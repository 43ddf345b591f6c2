#include "daemon/inputs/directives.hpp"

#include <cctype>
#include <charconv>
#include <utility>

#include "daemon/inputs/path_use.hpp"

namespace opkiln::daemon {
namespace {

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

size_t find_word(std::string_view text, std::string_view word, size_t at) {
  for (; (at = text.find(word, at)) != text.npos; ++at) {
    const size_t end = at + word.size();
    if ((at == 0 || !is_word_character(word[0]) || !is_word_character(text[at - 1])) &&
        (end == text.size() || !is_word_character(text[end]))) {
      break;
    }
  }
  return at;
}

// `rest` is what follows the macro's name.
HeaderTest read_header_test(const MacroLine& line, std::string_view rest) {
  if (!rest.starts_with('(')) {
    const bool is_alias = !line.name.empty() && trimmed(rest, " \r").empty();
    return {is_alias ? HeaderTest::forwarded : HeaderTest::opaque};
  }
  const std::string_view argument = trimmed(rest.substr(1, rest.find(')') - 1));
  if (std::ranges::count(line.parameters, argument) > 0) {
    return {HeaderTest::forwarded};
  }
  // In a macro, "name" is looked for beside whichever file expands it.
  const bool quoted = line.name.empty() && argument.starts_with('"') && argument.ends_with('"');
  const auto is_in_it = [&](auto& name) { return find_word(argument, name, 0) != argument.npos; };
  if (!(quoted || (argument.starts_with('<') && argument.ends_with('>'))) ||
      std::ranges::any_of(line.parameters, is_in_it)) {
    return {HeaderTest::opaque};
  }
  return {HeaderTest::literal,
          {.name = std::string(argument.substr(1, argument.size() - 2)),
           .quoted = quoted,
           .test = true}};
}

std::string without_line_splices(std::string_view text) {
  std::string joined;
  for (size_t slash = text.find('\\'); slash != std::string_view::npos; slash = text.find('\\')) {
    const size_t after = text.find_first_not_of(" \t\r", slash + 1);
    const bool splice = after != std::string_view::npos && text[after] == '\n';
    joined += text.substr(0, splice ? slash : slash + 1);
    text.remove_prefix(splice ? after + 1 : slash + 1);
  }
  return joined += text;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// Escapes by number become their characters, and all others blanks.
std::string unescaped(std::string_view literal) {
  std::string text;
  for (size_t slash = 0; (slash = literal.find('\\')) < literal.size() - 1 && !literal.empty();) {
    text += literal.substr(0, slash);
    literal.remove_prefix(slash + 1);
    const bool is_hex = literal.starts_with('x');
    const std::string_view digits = literal.substr(is_hex ? 1 : 0, is_hex ? 2 : 3);
    unsigned char code = ' ';
    const char* end = std::from_chars(digits.begin(), digits.end(), code, is_hex ? 16 : 8).ptr;
    text += static_cast<char>(code);
    literal.remove_prefix(std::max<size_t>(end - literal.begin(), 1));
  }
  return text += literal;
}

// Knows just enough of C++'s tokens to step over comments and literals.
class DirectiveScanner {
 public:
  explicit DirectiveScanner(std::string_view text) : m_rest(text) {}

  Directives scan() && {
    while (skip_blanks(), !m_rest.empty()) {
      const std::string_view before = m_rest;
      if (!m_line && (take("#") || take("%:"))) {
        end_statement();
        skip_blanks();
        on_directive(take_word());
        continue;
      }
      if (m_rest[0] == '"' || m_rest[0] == '\'') {
        const std::string_view literal = take_literal();
        on_literal(literal.substr(1, std::max<size_t>(literal.size(), 2) - 2));
      } else if (is_word_character(m_rest[0])) {
        on_word(take_word());
      } else if (const char mark = take_front(1)[0];
                 mark == ';' || (mark == '\n' && std::exchange(m_line, nullptr))) {
        end_statement();
      } else {
        m_path_use.on_mark(mark);
      }
      if (m_line) {
        m_line->body.append(before.substr(0, before.size() - m_rest.size()));
        m_line->body.append(m_rest.starts_with(' ') || m_rest.starts_with('\t') ? " " : "");
        m_line = m_line->body.ends_with('\n') ? nullptr : m_line;
      }
    }
    end_statement();
    return std::move(m_found);
  }

 private:
  bool take(std::string_view token) {
    const bool found = m_rest.starts_with(token);
    m_rest.remove_prefix(found ? token.size() : 0);
    return found;
  }

  std::string_view take_front(size_t size) {
    const std::string_view front = m_rest.substr(0, size);
    m_rest.remove_prefix(front.size());
    return front;
  }

  std::string_view take_through(std::string_view end) {
    const std::string_view body = take_front(m_rest.find(end));
    take(end);
    return body;
  }

  // A number may hold digit separators.
  std::string_view take_word() {
    const bool number = !m_rest.empty() && std::isdigit(static_cast<unsigned char>(m_rest[0]));
    return take_front(
        std::ranges::find_if_not(
            m_rest, [&](char c) { return is_word_character(c) || (number && c == '\''); }) -
        m_rest.begin());
  }

  // Ends at the line's end too, as a lone apostrophe under #if 0 does.
  std::string_view take_literal() {
    size_t end = 1;
    while (end < m_rest.size() && m_rest[end] != m_rest[0] && m_rest[end] != '\n') {
      end += m_rest[end] == '\\' ? 2 : 1;
    }
    return take_front(end + 1);
  }

  // Stops at a newline.
  void skip_blanks() {
    while (true) {
      take_front(m_rest.find_first_not_of(" \t\f\v"));
      if (take("/*")) {
        take_through("*/");
      } else if (m_rest.starts_with("//")) {
        take_front(m_rest.find_first_of("\r\n"));
      } else {
        return;
      }
    }
  }

  // Assemblers ignore case, and get the statement's literals joined.
  void end_statement() {
    const std::string text = lower_case(std::exchange(m_literals, {}));
    for (const char* order : {".incbin", ".include"}) {
      if (find_word(text, order, 0) != text.npos) {
        m_found.assembler_input = order;
      }
    }
    m_found.uses_own_path |= std::exchange(m_path_use, {}).is_more_than_a_message();
  }

  void on_include(bool next) {
    const bool may_be_first = !m_is_past_first_include;
    m_is_past_first_include |= m_open_conditionals == 0;
    skip_blanks();
    const bool quoted = take("\"");
    if (!quoted && !take("<")) {
      m_found.has_computed_include = true;
      m_found.starts_with_computed_include |= may_be_first;
      return;
    }
    const std::string_view name = take_front(m_rest.find_first_of(quoted ? "\"\n" : ">\n"));
    take_front(1);
    m_found.includes.push_back({std::string(name), quoted, next});
    m_found.leading_includes += may_be_first ? 1 : 0;
  }

  void on_directive(std::string_view word) {
    m_open_conditionals += word.starts_with("if") ? 1 : word == "endif" ? -1 : 0;
    if (word == "include" || word == "include_next" || word == "import") {
      on_include(word == "include_next");
    } else if (word == "embed") {
      m_found.untrackable = "#embed";
    } else if (word == "if" || word == "elif") {
      m_line = &m_found.macro_lines.emplace_back();
    } else if (word == "define") {
      skip_blanks();
      m_line = &m_found.macro_lines.emplace_back(MacroLine{std::string(take_word())});
      if (take("(")) {
        m_line->parameters =
            split(take_front(m_rest.find_first_of(")\n")), ", \t.") + Words{"__VA_ARGS__"};
        take(")");
      }
    } else {
      on_word(word);
    }
  }

  void on_word(std::string_view word) {
    m_path_use.on_word(word);
    if (word == "incbin") {  // A macro can make a string of it.
      m_found.assembler_input = ".incbin";
    }
    if (word == "__DATE__" || word == "__TIME__" || word == "__TIMESTAMP__") {
      m_found.untrackable = word;
    } else if ((word == "R" || word == "u8R" || word == "uR" || word == "UR" || word == "LR") &&
               take("\"")) {
      on_literal(take_through(")" + std::string(take_through("(")) + "\""));
    }
  }

  void on_literal(std::string_view literal) { m_literals += unescaped(literal); }

  MacroLine* m_line = nullptr;  // The one that is being read.
  int m_open_conditionals = 0;
  bool m_is_past_first_include = false;
  PathUse m_path_use;  // Of this statement.
  std::string m_literals;
  std::string_view m_rest;
  Directives m_found;
};

}  // namespace

Directives scan_directives(std::string_view text) {
  return DirectiveScanner(without_line_splices(text)).scan();
}

std::vector<HeaderTest> header_tests_in(const MacroLine& line, std::string_view macro) {
  std::vector<HeaderTest> tests;
  const std::string_view body = line.body;
  for (size_t at = 0; (at = find_word(body, macro, at)) != body.npos; at += macro.size()) {
    if (!trimmed(body.substr(0, at), " (").ends_with("defined")) {
      tests.push_back(read_header_test(line, trimmed(body.substr(at + macro.size()))));
    }
  }
  return tests;
}

}  // namespace opkiln::daemon
