// Branches, calls and the end of a thread.
#include "tests/simulator/core/grid.hpp"
#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

void branch(Warp& warp, const Instruction& instruction) { warp.jump(instruction.options[0]); }

// One entry of a brx.idx, whose position is the second option.
void branch_if_chosen(Warp& warp, const Instruction& instruction) {
  const u32* choices = warp.slots<u32>(instruction.operands[0]);
  for_each_lane(warp.active, [&](u32 lane) {
    warp.active &= choices[lane] == instruction.options[1] ? k_all_lanes : ~(1U << lane);
  });
  if (warp.active != 0) {
    branch(warp, instruction);
  }
}

void trap(Warp& /*warp*/, const Instruction& /*instruction*/) {
  fail(CUDA_ERROR_LAUNCH_FAILED, "a trap");
}

void copy_values(char* local, const std::vector<Range>& to, const std::vector<Range>& from) {
  require(to.size() == from.size(), CUDA_ERROR_ILLEGAL_INSTRUCTION,
          "the call does not fit its function");
  for (std::size_t index = 0; index < to.size(); ++index) {
    std::memcpy(local + to[index].begin, local + from[index].begin,
                std::min(to[index].size(), from[index].size()));
  }
}

// The operand is the function's address, and the option the call's number.
void call_function(Warp& warp, const Instruction& instruction) {
  const Program& program = warp.grid.program;
  const u32 here = warp.index();
  warp.suspend();
  for_each_lane(warp.active, [&](u32 lane) {
    const auto found = program.callees.find(warp.slots<u64>(instruction.operands[0])[lane]);
    warp.current_lane = lane;
    require(found != program.callees.end(), CUDA_ERROR_INVALID_PC, "there is no such function");
    const Callee& callee = found->second;
    char* local = warp.local_memory(lane);
    require(load<u32>(local + callee.return_slot) == k_poison, CUDA_ERROR_NOT_SUPPORTED,
            "the simulator has no recursion");
    std::memcpy(local + callee.return_slot, &here, sizeof here);
    copy_values(local, callee.signature.parameters,
                program.calls[instruction.options[0]].parameters);
    warp.resume({callee.entry, 1U << lane});
  });
}

// The offset is the function's own address.
void return_from_function(Warp& warp, const Instruction& instruction) {
  const Program& program = warp.grid.program;
  const Callee& callee = program.callees.at(instruction.offset);
  warp.suspend();
  for_each_lane(warp.active, [&](u32 lane) {
    char* local = warp.local_memory(lane);
    const u32 call = load<u32>(local + callee.return_slot);
    poison(local + callee.return_slot, sizeof call);
    copy_values(local, program.calls[program.code.at(call).options[0]].results,
                callee.signature.results);
    warp.resume({call + 1, 1U << lane});
  });
}

std::vector<Range> places_of(Decoder& decoder, const Term& list) {
  std::vector<Range> places;
  for (const Term& item : list.items) {
    const std::optional<Range> place = decoder.linker.find_variable(item.name);
    Decoder::expect(place && place->begin < k_param_window);
    places.push_back(*place);
  }
  return places;
}

void decode_call(Decoder& decoder) {
  const std::size_t at = decoder.term(0).is_list() ? 1 : 0;
  const Term& function = decoder.term(at);
  Signature call{.results = places_of(decoder, decoder.term(0))};
  if (decoder.count() > at + 1) {
    call.parameters = places_of(decoder, decoder.term(at + 1));
  }
  std::vector<Signature>& calls = decoder.linker.program.calls;
  const u32 number = calls.size();
  calls.push_back(call);
  if (!decode_built_in_call(decoder, function.name, number)) {
    const bool is_indirect = decoder.linker.find_register(function.name).has_value();
    decoder.linker.need_function(is_indirect ? "" : function.name, call.parameters.size());
    decoder.emit(call_function, {decoder.operand(function, ptx::k_u64)}).options = {number};
  }
}

void decode_indexed_branch(Decoder& decoder) {
  u32 position = 0;
  for (const Term& label : decoder.linker.find_branch_table(decoder.term(1).name)) {
    decoder.emit(branch_if_chosen, {decoder.operand(0, ptx::k_u32)}).options[1] = position++;
    decoder.linker.refer_to_label(label.name);
  }
  decoder.emit(trap);
}

}  // namespace

bool decode_control(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "bra") {
    decoder.emit(branch);
    decoder.linker.refer_to_label(decoder.term(0).name);
  } else if (name == "brx" && decoder.take("idx")) {
    decode_indexed_branch(decoder);
  } else if (name == "call") {
    decode_call(decoder);
  } else if (name == "exit" || (name == "ret" && decoder.linker.is_in_kernel())) {
    decoder.emit([](Warp& warp, const Instruction&) { end_threads(warp); });
  } else if (name == "ret") {
    decoder.emit(return_from_function).offset = decoder.linker.function_address();
  } else if (name == "trap") {
    decoder.emit(trap);
  } else {
    return false;
  }
  decoder.take("uni");
  return true;
}

}  // namespace simulator
