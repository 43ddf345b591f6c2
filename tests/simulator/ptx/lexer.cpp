#include "tests/simulator/ptx/lexer.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace simulator::ptx {
namespace {

bool is_in_word(char c) {
  return std::isalnum(static_cast<u8>(c)) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
}

std::size_t word_size(std::string_view text) {
  std::size_t size = 1;
  while (size < text.size()) {
    if (text.substr(size, 2) == "::") {
      size += 2;
    } else if (is_in_word(text[size]) && (text[size] != '.' || text[0] != '.')) {
      ++size;
    } else {
      break;
    }
  }
  return size;
}

}  // namespace

void Lexer::skip_blanks() {
  while (!m_rest.empty()) {
    std::size_t size = 1;
    if (m_rest.starts_with("//")) {
      size = m_rest.find('\n');
    } else if (m_rest.starts_with("/*")) {
      size = std::min(m_rest.find("*/"), m_rest.size()) + 2;
    } else if (m_rest[0] > ' ') {
      return;
    }
    const std::string_view blank = m_rest.substr(0, size);
    m_line += std::ranges::count(blank, '\n');
    m_rest.remove_prefix(blank.size());
  }
}

void Lexer::advance() {
  skip_blanks();
  std::size_t size = 1;
  if (m_rest.starts_with('"')) {
    size = std::min(m_rest.find('"', 1), m_rest.size()) + 1;
  } else if (!m_rest.empty() && is_in_word(m_rest[0])) {
    size = word_size(m_rest);
  }
  m_token = m_rest.substr(0, size);
  m_rest.remove_prefix(m_token.size());
}

std::string_view Lexer::next() {
  const std::string_view token = m_token;
  if (token.empty()) {
    reject();
  }
  advance();
  return token;
}

bool Lexer::accept(std::string_view token) {
  const bool is_next = m_token == token;
  if (is_next) {
    advance();
  }
  return is_next;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) {
    reject();
  }
}

u64 Lexer::integer() {
  const std::string digits(m_token);
  const bool is_binary = digits.starts_with("0b");
  char* end = nullptr;
  const u64 value = std::strtoull(digits.c_str() + (is_binary ? 2 : 0), &end, is_binary ? 2 : 0);
  if (end == digits.c_str() || (*end != '\0' && std::string_view(end) != "U")) {
    reject();
  }
  advance();
  return value;
}

void Lexer::skip_past(std::string_view token) {
  while (next() != token) {
  }
}

void Lexer::skip_braces() {
  skip_past("{");
  for (int depth = 1; depth > 0;) {
    const std::string_view token = next();
    depth += token == "{" ? 1 : token == "}" ? -1 : 0;
  }
}

void Lexer::skip_rest_of_line(u32 line) {
  while (m_line == line && !m_token.empty()) {
    advance();
  }
}

void Lexer::reject() const {
  fail(CUDA_ERROR_INVALID_PTX, "the simulator cannot read '{}' in line {} of the PTX", m_token,
       m_line);
}

}  // namespace simulator::ptx
