#include "tests/simulator/ptx/terms.hpp"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

namespace simulator::ptx {
namespace {

Term parse_number(Lexer& lexer) {
  const bool is_negative = lexer.accept("-");
  const std::string digits(lexer.peek());
  const int base_letter = digits.starts_with('0') ? std::tolower(digits[1]) : 0;
  if (base_letter != 'f' && base_letter != 'd' && digits.find('.') == digits.npos) {
    return {.value = is_negative ? -lexer.integer() : lexer.integer()};
  }
  lexer.next();
  const u64 bits = digits.find('.') == digits.npos ? std::strtoull(digits.c_str() + 2, nullptr, 16)
                                                   : std::bit_cast<u64>(std::stod(digits));
  return {.form = base_letter == 'f' ? Term::Form::f32 : Term::Form::f64,
          .value = bits ^ u64{is_negative} << (base_letter == 'f' ? 31 : 63)};
}

Term parse_name(Lexer& lexer) {
  Term term{.form = Term::Form::name, .is_negated = lexer.accept("!")};
  term.name = lexer.next();
  // Global addresses are generic ones already.
  if (term.name == "generic" && lexer.accept("(")) {
    term.name = lexer.next();
    lexer.expect(")");
  }
  return term;
}

void append_flattened(const Term& term, std::vector<Term>& flat) {
  if (!term.is_list()) {
    flat.push_back(term);
  }
  for (const Term& item : term.items) {
    append_flattened(item, flat);
  }
}

}  // namespace

std::optional<Type> type_named(std::string_view name) {
  using enum Kind;
  static const auto& types = *new std::map<std::string_view, Type>{
      {"b8", {bits, 8}},       {"b16", {bits, 16}},      {"b32", {bits, 32}},
      {"b64", {bits, 64}},     {"u8", {natural, 8}},     {"u16", {natural, 16}},
      {"u32", {natural, 32}},  {"u64", {natural, 64}},   {"s8", {integer, 8}},
      {"s16", {integer, 16}},  {"s32", {integer, 32}},   {"s64", {integer, 64}},
      {"f16", {real, 16}},     {"f16x2", {real, 16, 2}}, {"f32", {real, 32}},
      {"f64", {real, 64}},     {"bf16", {bfloat, 16}},   {"bf16x2", {bfloat, 16, 2}},
      {"tf32", {tf32, 32}},    {"e4m3x2", {e4m3, 8, 2}}, {"e5m2x2", {e5m2, 8, 2}},
      {"pred", {predicate, 1}}};
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

u64 Term::bits_as(Type type) const {
  if (form == Form::f64 && type == k_f32) {
    return std::bit_cast<u32>(static_cast<float>(std::bit_cast<double>(value)));
  }
  if (form == Form::f32 && type == k_f64) {
    return std::bit_cast<u64>(double{std::bit_cast<float>(static_cast<u32>(value))});
  }
  return value;
}

Term parse_term(Lexer& lexer) {
  if (lexer.accept("[")) {
    Term address = parse_term(lexer);
    if (lexer.peek() == ",") {  // A texture's or a tensor's coordinates follow.
      lexer.skip_past("]");
    } else {
      lexer.expect("]");
    }
    return address;
  }
  if (lexer.peek() == "{" || lexer.peek() == "(") {
    const char* end = lexer.next() == "{" ? "}" : ")";
    return {.form = Term::Form::list, .items = parse_terms(lexer, end)};
  }
  const std::string_view first = lexer.peek();
  const bool is_number = first == "-" || (!first.empty() && std::isdigit(first[0]) != 0);
  Term term = is_number ? parse_number(lexer) : parse_name(lexer);
  while (lexer.accept("+") || lexer.peek() == "-") {
    term.value += parse_number(lexer).value;
  }
  if (lexer.accept("|")) {
    return {.form = Term::Form::list, .items = {term, parse_name(lexer)}};
  }
  return term;
}

std::vector<Term> parse_terms(Lexer& lexer, std::string_view end) {
  std::vector<Term> terms;
  if (lexer.peek() != end) {
    do {
      terms.push_back(parse_term(lexer));
    } while (lexer.accept(","));
  }
  lexer.expect(end);
  return terms;
}

std::optional<Space> space_declared_by(std::string_view directive) {
  if (directive == ".global" || directive == ".const") {
    return Space::global;
  }
  if (directive == ".shared" || directive == ".local") {
    return directive == ".shared" ? Space::shared : Space::local;
  }
  return directive == ".param" ? std::optional(Space::param) : std::nullopt;
}

Variable parse_variable(Lexer& lexer) {
  const std::optional<Space> space = space_declared_by(lexer.peek());
  if (!space) {
    lexer.reject();
  }
  lexer.next();
  Variable variable{.space = *space};
  u64 count = 1;
  bool describes_pointee = false;
  while (lexer.peek().starts_with('.')) {
    const std::string_view word = lexer.next().substr(1);
    describes_pointee |= word == "ptr";
    if (word == "align") {
      const u64 alignment = lexer.integer();
      variable.alignment = describes_pointee ? variable.alignment : alignment;
    } else if (word == "attribute") {
      lexer.skip_past(")");
    } else if (word == "v2" || word == "v4") {
      count = word[1] - '0';
    } else if (const std::optional<Type> type = type_named(word)) {
      variable.type = *type;
    } else if (!describes_pointee) {
      lexer.reject();
    }
  }
  variable.alignment = std::max<u32>(variable.alignment, count * variable.type.size());
  variable.name = lexer.next();
  while (lexer.accept("[")) {
    count *= lexer.peek() == "]" ? 0 : lexer.integer();
    lexer.expect("]");
  }
  if (lexer.accept("=")) {
    append_flattened(parse_term(lexer), variable.initial);
  }
  variable.size = std::max<u64>(count, variable.initial.size()) * variable.type.size();
  return variable;
}

}  // namespace simulator::ptx
