// The phrases that occur both inside and outside functions.
#pragma once

#include "tests/simulator/ptx/syntax.hpp"

namespace simulator::ptx {

Term parse_term(Lexer& lexer);

// Terms with commas between them, up to and including `end`.
std::vector<Term> parse_terms(Lexer& lexer, std::string_view end);

// For a directive such as ".shared".
std::optional<Space> space_declared_by(std::string_view directive);

// From its space to its initialiser.
Variable parse_variable(Lexer& lexer);

}  // namespace simulator::ptx
