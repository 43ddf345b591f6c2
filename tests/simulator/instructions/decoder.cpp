#include "tests/simulator/instructions/decoder.hpp"

#include <algorithm>

namespace simulator {
namespace {

bool decode_arithmetic(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (type.is_whole()) {
    return decode_integer(decoder, type);
  }
  return type.bits == 16 ? decode_half(decoder, type)
                         : type.kind == Kind::real && decode_float(decoder, type);
}

}  // namespace

Decoder::Decoder(Linker& into, const ptx::Statement& statement)
    : linker(into),
      m_statement(statement),
      m_name(statement.opcode.substr(0, statement.opcode.find('.'))) {
  for (std::string_view rest = statement.opcode.substr(m_name.size()); !rest.empty();) {
    m_modifiers.push_back(rest.substr(1, rest.find('.', 1) - 1));
    rest.remove_prefix(m_modifiers.back().size() + 1);
  }
}

void Decoder::expect(bool condition) {
  require(condition, CUDA_ERROR_NOT_SUPPORTED, "the simulator does not know this instruction");
}

bool Decoder::has(std::string_view modifier) const {
  return std::ranges::count(m_modifiers, modifier) > 0;
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(m_modifiers, modifier);
  if (found == m_modifiers.end()) {
    return false;
  }
  m_modifiers.erase(found);
  return true;
}

std::string_view Decoder::take_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) {
      return modifier;
    }
  }
  return "";
}

void Decoder::take_all(std::initializer_list<std::string_view> modifiers) {
  while (!take_any(modifiers).empty()) {
  }
}

Type Decoder::take_type() {
  const auto found = std::ranges::find_if(
      m_modifiers, [](std::string_view modifier) { return ptx::type_named(modifier).has_value(); });
  expect(found != m_modifiers.end());
  const Type type = *ptx::type_named(*found);
  m_modifiers.erase(found);
  return type;
}

ptx::Space Decoder::take_space() {
  using enum ptx::Space;
  if (!take_any({"shared", "shared::cta", "shared::cluster"}).empty()) {
    return shared;
  }
  if (!take_any({"param", "param::entry", "param::func"}).empty()) {
    return param;
  }
  return take("global") || take("const") ? global : take("local") ? local : generic;
}

const Term& Decoder::term(std::size_t index) const {
  expect(index < count());
  return m_statement.operands[index];
}

Operand Decoder::wide_operand(const Term& term, Type type) {
  expect(!term.is_list());
  if (term.form != Term::Form::name) {
    return constant(term.bits_as(type), type);
  }
  if (term.name == "_") {
    return temporary(type);
  }
  if (std::optional<Operand> found = linker.find_register(term.name)) {
    expect(found->slot_size >= slot_size_of(type) && term.value == 0);
    found->is_negated = term.is_negated;
    return *found;
  }
  const std::optional<Range> variable = linker.find_variable(term.name);
  require(variable.has_value(), CUDA_ERROR_NOT_SUPPORTED, "the simulator does not know {}",
          term.name);
  return constant(variable->begin + term.value, type);
}

Operand Decoder::operand(const Term& term, Type type) {
  const Operand found = wide_operand(term, type);
  expect(found.slot_size == slot_size_of(type));
  return found;
}

Instruction& Decoder::emit(Handler handler, std::initializer_list<Operand> operands) {
  expect(handler != nullptr);
  Instruction instruction{.execute = handler};
  std::ranges::copy(operands, instruction.operands.begin());
  if (m_statement.guard) {
    instruction.guard = operand(*m_statement.guard, ptx::k_pred);
    instruction.is_guarded = true;
  }
  return linker.program.code.emplace_back(instruction);
}

Instruction& Decoder::emit_plain(Handler handler, std::initializer_list<Type> types) {
  expect(count() == types.size());
  Instruction& instruction = emit(handler);
  for (std::size_t index = 0; index < types.size(); ++index) {
    instruction.operands[index] = operand(index, types.begin()[index]);
  }
  return instruction;
}

Operand Decoder::compute(Handler handler, Type type, std::initializer_list<Operand> sources) {
  Instruction& instruction = emit(handler, {temporary(type)});
  std::ranges::copy(sources, instruction.operands.begin() + 1);
  return instruction.operands[0];
}

Instruction& Decoder::emit_access(Handler handler, ptx::Space space, const Term& address) {
  const bool has_name = address.form == Term::Form::name;
  std::optional<Operand> base = has_name ? linker.find_register(address.name) : std::nullopt;
  const std::optional<Range> variable =
      has_name && !base ? linker.find_variable(address.name) : std::nullopt;
  // Only a global variable's own address is a generic one.
  expect(base || !has_name ||
         (variable && (space != ptx::Space::generic || variable->begin >> 32 != 0)));
  Instruction& instruction = emit(handler, {base ? *base : constant(0, ptx::k_u64)});
  instruction.space = space;
  instruction.offset = address.value + (variable ? variable->begin : 0);
  return instruction;
}

void decode_statement(Linker& linker, const ptx::Statement& statement) {
  Decoder decoder(linker, statement);
  const auto families = {decode_move,   decode_memory,          decode_conversion,
                         decode_bits,   decode_comparison,      decode_control,
                         decode_warp,   decode_synchronisation, decode_memory_barrier,
                         decode_atomic, decode_arithmetic};
  Decoder::expect(std::ranges::any_of(families, [&](auto* decode) { return decode(decoder); }));
  decoder.finish();
}

}  // namespace simulator
