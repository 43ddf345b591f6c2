// A kernel and the functions that it calls, decoded once for all launches.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "tests/simulator/ptx/syntax.hpp"

namespace simulator {

constexpr u32 k_warp_size = 32;

// A bit for each lane.
using Lanes = u32;
constexpr Lanes k_all_lanes = ~Lanes{0};

// Where the other spaces lie among generic addresses. Global addresses are below them all.
constexpr u64 k_window_size = u64{1} << 56;
constexpr u64 k_shared_window = 1 * k_window_size;
constexpr u64 k_local_window = 2 * k_window_size;
constexpr u64 k_param_window = 3 * k_window_size;
constexpr u64 k_function_window = 4 * k_window_size;

// Registers are rows of 32 slots. A slot of 4 bytes also holds narrower values, and then its upper
// bits mean nothing. A predicate is one word of Lanes.
struct Operand {
  u32 offset = 0;
  bool is_constant = false;
  u8 slot_size = 0;  // 0 for a predicate.
  bool is_negated = false;
};

struct alignas(64) CacheLine {
  char bytes[64];
};

class Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

// A statement becomes one of these or several. The handler says what the other members mean.
struct Instruction {
  Handler execute = nullptr;
  Operand guard;
  bool is_guarded = false;
  bool is_counted = false;  // True for the first of a statement.
  ptx::Space space = ptx::Space::generic;
  std::array<Operand, 9> operands;
  std::array<u32, 4> options{};
  u32 used_words = 0;  // Of a load. The others are a struct's padding, which nothing reads.
  u64 offset = 0;
  void (*function)() = nullptr;

  template <class Function>
  void set_function(Function* helper) {
    function = reinterpret_cast<void (*)()>(helper);
  }

  template <class Function>
  Function* function_as() const {
    return reinterpret_cast<Function*>(function);
  }
};

// Where an instruction came from.
struct Origin {
  std::string_view opcode;
  u32 line;
  ptx::SourceLine source;
  ptx::SourceLine inlined_at;
};

// Places in local memory. Each function has one frame there, so none may call itself.
struct Signature {
  std::vector<Range> parameters;
  std::vector<Range> results;
};

struct Callee {
  u32 entry = 0;
  u32 return_slot = 0;  // It holds the index of the call, or else poison.
  Signature signature;
};

struct Program {
  const ptx::Module* module = nullptr;
  std::vector<Instruction> code;
  std::vector<Origin> origins;
  std::vector<CacheLine> constants;
  std::map<u64, Callee> callees;  // By their addresses.
  std::vector<Signature> calls;
  u32 register_bytes = 0;
  u32 local_bytes = 0;
  std::vector<Range> shared_variables;  // Gaps lie between them, where an overrun shows.
  u32 static_shared_bytes = 0;
  u32 narrowest_shared_access = 4;
  bool polls_global_memory = false;

  // Such as "ld.global.f32 at saxpy.cu:4".
  std::string describe(u32 index) const;
};

// The place of each parameter among a kernel's, as the driver lays them out.
std::vector<Range> lay_out_parameters(const ptx::Function& kernel);

}  // namespace simulator
