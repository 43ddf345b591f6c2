// Turns one statement into instructions. Each modifier must be taken, or the statement is unknown.
#pragma once

#include <initializer_list>

#include "tests/simulator/instructions/linker.hpp"

namespace simulator {

using ptx::Kind;
using ptx::Term;
using ptx::Type;

u8 slot_size_of(Type type);

class Decoder {
 public:
  Decoder(Linker& into, const ptx::Statement& statement);

  // The opcode without its modifiers.
  std::string_view name() const { return m_name; }

  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  // The first of these that is there, or "".
  std::string_view take_any(std::initializer_list<std::string_view> modifiers);
  // Takes hints that change no result, such as those for caches.
  void take_all(std::initializer_list<std::string_view> modifiers);
  Type take_type();
  ptx::Space take_space();

  std::size_t count() const { return m_statement.operands.size(); }
  const Term& term(std::size_t index) const;

  // A register, or a constant for a number or a variable's address. The second also takes a
  // register that is wider than the type, as loads, stores and conversions do.
  Operand operand(const Term& term, Type type);
  Operand wide_operand(const Term& term, Type type);
  Operand operand(std::size_t index, Type type) { return operand(term(index), type); }

  Operand constant(u64 bits, Type type) { return linker.constant(bits, type); }
  Operand temporary(Type type) { return linker.temporary(type); }

  // The result is good until the next call. By custom the first operand is the one written.
  Instruction& emit(Handler handler, std::initializer_list<Operand> operands = {});
  // With the statement's own operands, of these types.
  Instruction& emit_plain(Handler handler, std::initializer_list<Type> types);
  // Gives a temporary with the result.
  Operand compute(Handler handler, Type type, std::initializer_list<Operand> sources);
  // The address becomes the first operand and the offset.
  Instruction& emit_access(Handler handler, ptx::Space space, const Term& address);

  // Throws that the statement is unknown, unless `condition` holds.
  static void expect(bool condition);
  void finish() const { expect(m_modifiers.empty()); }

  Linker& linker;

 private:
  const ptx::Statement& m_statement;
  std::string_view m_name;
  std::vector<std::string_view> m_modifiers;
};

// Each returns false if the statement is not of its family.
bool decode_atomic(Decoder& decoder);
bool decode_bits(Decoder& decoder);
bool decode_comparison(Decoder& decoder);
bool decode_control(Decoder& decoder);
bool decode_conversion(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_memory_barrier(Decoder& decoder);
bool decode_move(Decoder& decoder);
bool decode_synchronisation(Decoder& decoder);
bool decode_warp(Decoder& decoder);
// These are asked last, and have the arithmetic of their types.
bool decode_float(Decoder& decoder, Type type);
bool decode_half(Decoder& decoder, Type type);
bool decode_integer(Decoder& decoder, Type type);

// Returns false if the simulator has no such function built in.
bool decode_built_in_call(Decoder& decoder, std::string_view name, u32 call);
// Returns false if `name` is no special register.
bool decode_special_register(Decoder& decoder, Operand target, std::string_view name);

void decode_statement(Linker& linker, const ptx::Statement& statement);

}  // namespace simulator
