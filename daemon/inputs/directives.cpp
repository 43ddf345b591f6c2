#include "daemon/inputs/directives.hpp"

#include <algorithm>
#include <cctype>

namespace opkiln::daemon {
namespace {

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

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

// Knows just enough of C++'s tokens to step over comments and literals.
class DirectiveScanner {
 public:
  explicit DirectiveScanner(std::string_view text) : m_rest(text) {}

  Directives scan() && {
    while (skip_blanks(), !m_rest.empty()) {
      if (take("#") || take("%:")) {
        skip_blanks();
        on_directive(take_word());
      } else if (m_rest[0] == '"' || m_rest[0] == '\'') {
        on_literal(take_literal());
      } else if (is_word_character(m_rest[0])) {
        on_word(take_word());
      } else {
        m_rest.remove_prefix(1);
      }
    }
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

  bool take_header_name(Directive directive) {
    skip_blanks();
    directive.quoted = take("\"");
    if (!directive.quoted && !take("<")) {
      return false;
    }
    directive.name = take_front(m_rest.find_first_of(directive.quoted ? "\"\n" : ">\n"));
    take_front(1);
    m_found.includes.push_back(std::move(directive));
    return true;
  }

  void on_directive(std::string_view word) {
    if (word == "include" || word == "include_next" || word == "import") {
      m_found.has_computed_include |= !take_header_name({.next = word == "include_next"});
    } else if (word == "embed") {
      m_found.untrackable = "#embed";
    } else if (word == "define") {
      skip_blanks();
      take_word();
    } else {
      on_word(word);
    }
  }

  void on_word(std::string_view word) {
    if (word == "__has_include" || word == "__has_include_next") {
      skip_blanks();
      if (take("(") && !take_header_name({.next = word.ends_with("next"), .test = true})) {
        m_found.untrackable = "__has_include of a macro";
      }
    } else if (word == "__DATE__" || word == "__TIME__" || word == "__TIMESTAMP__") {
      m_found.untrackable = word;
    } else if ((word == "R" || word == "u8R" || word == "uR" || word == "UR" || word == "LR") &&
               take("\"")) {
      on_literal(take_through(")" + std::string(take_through("(")) + "\""));
    }
  }

  void on_literal(std::string_view literal) {
    if (literal.find(".incbin") != std::string_view::npos) {
      m_found.untrackable = ".incbin";
    }
  }

  std::string_view m_rest;
  Directives m_found;
};

}  // namespace

Directives scan_directives(std::string_view text) {
  return DirectiveScanner(without_line_splices(text)).scan();
}

std::string untrackable_define(const std::vector<std::string>& defines) {
  for (const std::string& define : defines) {
    if (const std::string used = scan_directives(define).untrackable; !used.empty()) {
      return define + " uses " + used;
    }
  }
  return "";
}

}  // namespace opkiln::daemon
