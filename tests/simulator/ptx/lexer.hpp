// Splits PTX into words, strings and single marks.
#pragma once

#include "tests/simulator/basics.hpp"

namespace simulator::ptx {

class Lexer {
 public:
  explicit Lexer(std::string_view text) : m_rest(text) { advance(); }

  // Empty at the end. An opcode with its modifiers is one word, but each directive is its own.
  std::string_view peek() const { return m_token; }
  u32 line() const { return m_line; }

  std::string_view next();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  u64 integer();

  // Leaves off after the next `token`.
  void skip_past(std::string_view token);
  // Leaves off after the brace that closes the next one.
  void skip_braces();
  void skip_rest_of_line(u32 line);

  [[noreturn]] void reject() const;

 private:
  void advance();
  void skip_blanks();

  std::string_view m_rest;
  std::string_view m_token;
  u32 m_line = 1;
};

}  // namespace simulator::ptx
