// Gives the names of a kernel, and of the functions that it calls, their registers and addresses.
#pragma once

#include "tests/simulator/core/program.hpp"

namespace simulator {

// Of a module's global variables and functions.
using Addresses = std::map<std::string, u64, std::less<>>;

// Throws for any instruction that the simulator does not know, even if it would never run.
Program decode_kernel(const ptx::Module& module, const ptx::Function& kernel,
                      const Addresses& addresses);

class Linker {
 public:
  Linker(const ptx::Module& module, const Addresses& addresses);

  Program link(const ptx::Function& kernel) &&;

  // These look outwards from the statement that is being decoded.
  std::optional<Operand> find_register(std::string_view name);
  std::optional<Range> find_variable(std::string_view name);
  const std::vector<ptx::Term>& find_branch_table(std::string_view name) const;
  // Makes the last instruction's first option the index at that label.
  void refer_to_label(std::string_view name);

  // Whether more than one operand in the function has that name.
  bool is_named_again(std::string_view name) { return m_mentions[name] > 1; }

  Operand constant(u64 bits, ptx::Type type);
  // It lasts for one statement.
  Operand temporary(ptx::Type type);
  Operand carry_flag() const { return m_carry_flag; }

  // For a direct call, or with no name for an indirect one that has so many arguments.
  void need_function(std::string_view name, std::size_t arguments);
  // That of the function which is being decoded.
  u64 function_address() const { return m_addresses.find(m_function->name)->second; }
  bool is_in_kernel() const { return m_function->is_kernel; }

  Program program;

 private:
  using ScopedName = std::pair<u32, std::string_view>;

  template <class Look>
  auto look_outwards(const Look& look) const;
  void link_function(const ptx::Function& function);
  Callee place_parameters(const ptx::Function& function);
  Range place(const ptx::Variable& variable);
  Operand allocate(ptx::Type type);

  const ptx::Module& m_module;
  const Addresses& m_addresses;
  Operand m_carry_flag = allocate(ptx::k_pred);
  std::vector<const ptx::Function*> m_needed;
  std::map<std::pair<u64, u8>, Operand> m_constants;
  std::vector<Operand> m_temporaries;
  std::size_t m_temporaries_in_use = 0;
  std::map<std::string_view, Range> m_module_shared;

  const ptx::Function* m_function = nullptr;
  ptx::Body m_body;
  u32 m_scope = 0;
  std::map<std::string_view, u32> m_mentions;
  std::map<ScopedName, Operand> m_registers;
  std::map<ScopedName, Range> m_variables;
  std::vector<std::pair<u32, u32>> m_jumps;  // An instruction, and the statement that it goes to.
};

}  // namespace simulator
