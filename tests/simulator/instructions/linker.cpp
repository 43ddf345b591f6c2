#include "tests/simulator/instructions/linker.hpp"

#include <algorithm>

#include "tests/simulator/core/shared_memory.hpp"
#include "tests/simulator/instructions/decoder.hpp"

namespace simulator {
namespace {

constexpr u32 k_gap_between_shared_variables = 32;

template <class Map>
auto* value_in(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

void count_mentions(const std::vector<ptx::Term>& terms, std::map<std::string_view, u32>& counts) {
  for (const ptx::Term& term : terms) {
    ++counts[term.name];
    count_mentions(term.items, counts);
  }
}

}  // namespace

u8 slot_size_of(ptx::Type type) { return type == ptx::k_pred ? 0 : type.size() == 8 ? 8 : 4; }

Linker::Linker(const ptx::Module& module, const Addresses& addresses)
    : program{.module = &module, .constants = std::vector<CacheLine>(1)},
      m_module(module),
      m_addresses(addresses) {}

// The first pointer that `look` gives, and the scope that it was given.
template <class Look>
auto Linker::look_outwards(const Look& look) const {
  for (u32 scope = m_scope;; scope = m_body.scopes[scope].parent) {
    if (const auto* found = look(m_body.scopes[scope]); found != nullptr || scope == 0) {
      return std::pair(found, scope);
    }
  }
}

Operand Linker::allocate(ptx::Type type) {
  const u8 slot_size = slot_size_of(type);
  const u32 offset = round_up(program.register_bytes, slot_size == 0 ? 4 : sizeof(CacheLine));
  program.register_bytes = offset + (slot_size == 0 ? sizeof(Lanes) : slot_size * k_warp_size);
  return {.offset = offset, .slot_size = slot_size};
}

std::optional<Operand> Linker::find_register(std::string_view name) {
  const std::string_view prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
  const auto [type, scope] = look_outwards([&](const ptx::Scope& it) {
    const ptx::Type* single = value_in(it.registers, name);
    return single != nullptr || prefix == name ? single : value_in(it.numbered_registers, prefix);
  });
  if (type == nullptr) {
    return std::nullopt;
  }
  const Operand* known = value_in(m_registers, {scope, name});
  return known != nullptr ? *known : m_registers[{scope, name}] = allocate(*type);
}

Range Linker::place(const ptx::Variable& variable) {
  require(variable.space != ptx::Space::global, CUDA_ERROR_NOT_SUPPORTED,
          "the simulator has no global variables inside functions");
  if (variable.space != ptx::Space::shared) {
    const u64 begin = round_up(program.local_bytes, variable.alignment);
    program.local_bytes = begin + variable.size;
    return {begin, begin + variable.size};
  }
  if (variable.size == 0) {
    return {k_dynamic_shared_address, k_dynamic_shared_address};
  }
  std::vector<Range>& all = program.shared_variables;
  const u64 begin = round_up(
      all.empty() ? k_static_shared_address : all.back().end + k_gap_between_shared_variables,
      std::max<u32>(variable.alignment, 16));
  program.static_shared_bytes =
      round_up(program.static_shared_bytes, variable.alignment) + variable.size;
  return all.emplace_back(Range{begin, begin + variable.size});
}

std::optional<Range> Linker::find_variable(std::string_view name) {
  const auto [variable, scope] =
      look_outwards([&](const ptx::Scope& it) { return value_in(it.variables, name); });
  if (const Range* known = value_in(m_variables, {scope, name})) {
    return *known;
  }
  if (variable != nullptr) {
    return m_variables[{scope, name}] = place(*variable);
  }
  if (const auto found = m_addresses.find(name); found != m_addresses.end()) {
    return Range{found->second, found->second};
  }
  const ptx::Variable* shared = value_in(m_module.variables, name);
  if (shared != nullptr && !m_module_shared.contains(name)) {
    m_module_shared[name] = place(*shared);
  }
  return shared != nullptr ? std::optional(m_module_shared[name]) : std::nullopt;
}

const std::vector<ptx::Term>& Linker::find_branch_table(std::string_view name) const {
  const auto* table =
      look_outwards([&](const ptx::Scope& it) { return value_in(it.branch_tables, name); }).first;
  require(table != nullptr, CUDA_ERROR_INVALID_PTX, "there is no table {}", name);
  return *table;
}

void Linker::refer_to_label(std::string_view name) {
  const u32* statement =
      look_outwards([&](const ptx::Scope& it) { return value_in(it.labels, name); }).first;
  require(statement != nullptr, CUDA_ERROR_INVALID_PTX, "there is no label {}", name);
  m_jumps.emplace_back(program.code.size() - 1, *statement);
}

Operand Linker::constant(u64 bits, ptx::Type type) {
  const u8 slot_size = slot_size_of(type);
  const auto [entry, is_new] = m_constants.try_emplace({bits, slot_size});
  if (is_new) {
    const u64 value = slot_size == 0 && bits != 0 ? k_all_lanes : bits;
    const u32 step = std::max<u32>(slot_size, sizeof(Lanes));
    const u32 first = program.constants.size();
    program.constants.resize(first + std::size_t{step} * k_warp_size / sizeof(CacheLine));
    for (std::size_t lane = 0; lane < k_warp_size; ++lane) {
      std::memcpy(reinterpret_cast<char*>(&program.constants[first]) + lane * step, &value, step);
    }
    entry->second = {first * u32{sizeof(CacheLine)}, true, slot_size};
  }
  return entry->second;
}

Operand Linker::temporary(ptx::Type type) {
  if (m_temporaries_in_use == m_temporaries.size()) {
    m_temporaries.push_back(allocate(ptx::k_u64));
  }
  return {.offset = m_temporaries[m_temporaries_in_use++].offset, .slot_size = slot_size_of(type)};
}

void Linker::need_function(std::string_view name, std::size_t arguments) {
  bool is_found = false;
  for (const auto& [known, function] : m_module.functions) {
    const bool fits = name.empty() ? function.parameters.size() == arguments : known == name;
    if (fits && function.body && !function.is_kernel) {
      is_found = true;
      if (std::ranges::count(m_needed, &function) == 0) {
        m_needed.push_back(&function);
      }
    }
  }
  require(is_found || name.empty(), CUDA_ERROR_NOT_SUPPORTED, "the simulator has no function {}",
          name);
}

Callee Linker::place_parameters(const ptx::Function& function) {
  Callee callee{.entry = static_cast<u32>(program.code.size())};
  if (function.is_kernel) {
    const std::vector<Range> places = lay_out_parameters(function);
    for (std::size_t index = 0; index < places.size(); ++index) {
      m_variables[{0, function.parameters[index].name}] = {k_param_window + places[index].begin,
                                                           k_param_window + places[index].end};
    }
    return callee;
  }
  callee.return_slot = place({.space = ptx::Space::local, .alignment = 4, .size = 4}).begin;
  for (const ptx::Variable& parameter : function.parameters) {
    callee.signature.parameters.push_back(m_variables[{0, parameter.name}] = place(parameter));
  }
  for (const ptx::Variable& result : function.results) {
    callee.signature.results.push_back(m_variables[{0, result.name}] = place(result));
  }
  return callee;
}

void Linker::link_function(const ptx::Function& function) {
  m_function = &function;
  m_body = ptx::parse_body(function);
  m_body.statements.push_back({.opcode = "ret"});
  m_registers.clear();
  m_variables.clear();
  m_jumps.clear();
  m_mentions.clear();
  for (const ptx::Statement& statement : m_body.statements) {
    count_mentions(statement.operands, m_mentions);
  }
  program.callees[function_address()] = place_parameters(function);
  std::vector<u32> starts;
  for (const ptx::Statement& statement : m_body.statements) {
    const u32 start = starts.emplace_back(program.code.size());
    const Origin origin{statement.opcode, statement.line, statement.source, statement.inlined_at};
    m_scope = statement.scope;
    m_temporaries_in_use = 0;
    program.origins.push_back(origin);
    try {
      decode_statement(*this, statement);
    } catch (const Error& error) {
      fail(error.code, "{}: {}", error.what(), program.describe(start));
    }
    program.code.at(start).is_counted = true;
    program.origins.resize(program.code.size(), origin);
  }
  for (const auto& [instruction, statement] : m_jumps) {
    program.code[instruction].options[0] = starts[statement];
  }
}

Program Linker::link(const ptx::Function& kernel) && {
  m_needed = {&kernel};
  for (std::size_t done = 0; done < m_needed.size(); ++done) {
    link_function(*m_needed[done]);
  }
  return std::move(program);
}

Program decode_kernel(const ptx::Module& module, const ptx::Function& kernel,
                      const Addresses& addresses) {
  return Linker(module, addresses).link(kernel);
}

}  // namespace simulator
