// mbarrier and st.async. The operands are the barrier's address, a result and a value. The state
// that an arrival gives is the number of its phase.
#include "tests/simulator/instructions/lanewise.hpp"
#include "tests/simulator/instructions/memory.hpp"

namespace simulator {
namespace {

// Calls action(barrier, lane, value) for each active lane.
template <class Action>
void for_each_barrier(Warp& warp, const Instruction& instruction, bool creates,
                      const Action& action) {
  const Row<u64> addresses = addresses_of(warp, instruction);
  const Row<u64> values = warp.get_any(instruction.operands[2]);
  const Places places(warp, instruction.space, addresses, sizeof(u64), Access::atomic);
  require(places.in_shared_memory() == warp.active, CUDA_ERROR_ILLEGAL_ADDRESS,
          "an mbarrier must be in shared memory");
  for_each_lane(warp.active, [&](u32 lane) {
    auto& barriers = places.block_of(lane).memory_barriers;
    const u32 address = addresses[lane] % (1U << k_shared_address_bits);
    warp.current_lane = lane;
    require(creates || barriers.contains(address), CUDA_ERROR_LAUNCH_FAILED,
            "the mbarrier is not initialised");
    places.note_access(lane, creates ? Access::write : Access::read, false);
    action(barriers[address], lane, values[lane]);
  });
}

void initialise_barrier(Warp& warp, const Instruction& instruction) {
  for_each_barrier(warp, instruction, true, [](MemoryBarrier& barrier, u32, i64 count) {
    barrier = {.expected = count, .pending = count};
  });
}

// The options are the sign with which the value counts as bytes, or 0, and whether it arrives.
void update_barrier(Warp& warp, const Instruction& instruction) {
  const i64 sign = static_cast<i32>(instruction.options[0]);
  const bool arrives = instruction.options[1] != 0;
  Row<u64> phases{};
  for_each_barrier(warp, instruction, false, [&](MemoryBarrier& barrier, u32 lane, i64 value) {
    phases[lane] = barrier.phase;
    barrier.pending_bytes += sign * value;
    barrier.pending -= !arrives ? 0 : sign != 0 ? 1 : value;
    require(barrier.pending >= 0, CUDA_ERROR_LAUNCH_FAILED,
            "the mbarrier gets more than its {} arrivals", barrier.expected);
    warp.clock.release(barrier.arriving);
    barrier.settle();
  });
  warp.set(instruction.operands[1], phases);
  warp.grid.has_progressed = true;
}

// The option says whether the value is a parity, or else a state.
void test_barrier(Warp& warp, const Instruction& instruction) {
  Lanes complete = 0;
  for_each_barrier(warp, instruction, false, [&](MemoryBarrier& barrier, u32 lane, u64 value) {
    if (instruction.options[0] != 0 ? barrier.phase % 2 != value % 2 : barrier.phase > value) {
      complete |= 1U << lane;
      warp.clock.acquire(barrier.arrived);
    }
  });
  warp.set_predicate(instruction.operands[1], complete);
  if (complete != warp.active) {
    warp.yield(warp.index() + 1);
  }
}

Instruction& emit_on_barrier(Decoder& decoder, Handler handler, ptx::Space space,
                             const Term& address, Operand result, Operand value) {
  Instruction& instruction = decoder.emit_access(handler, space, address);
  instruction.operands[1] = result;
  instruction.operands[2] = value;
  return instruction;
}

constexpr auto k_completes_bytes = static_cast<u32>(-1);

}  // namespace

void decode_async_store(Decoder& decoder) {
  Decoder::expect(decoder.take("mbarrier::complete_tx::bytes"));
  const Instruction store = emit_load_or_store(decoder, false);
  emit_on_barrier(decoder, update_barrier, store.space, decoder.term(2),
                  decoder.temporary(ptx::k_u64), decoder.constant(store.options[3], ptx::k_u32))
      .options = {k_completes_bytes, false};
}

bool decode_memory_barrier(Decoder& decoder) {
  if (decoder.name() != "mbarrier") {
    return false;
  }
  take_memory_modifiers(decoder);
  const ptx::Space space = decoder.take_space();
  Decoder::expect(decoder.take("b64"));
  const Operand unused = decoder.temporary(ptx::k_u64);
  const Operand one = decoder.constant(1, ptx::k_u32);
  if (decoder.take("arrive")) {
    emit_on_barrier(decoder, update_barrier, space, decoder.term(1), decoder.operand(0, ptx::k_u64),
                    decoder.count() > 2 ? decoder.operand(2, ptx::k_u32) : one)
        .options = {decoder.take("expect_tx"), true};
  } else if (decoder.take("try_wait") || decoder.take("test_wait")) {
    const bool has_parity = decoder.take("parity");
    emit_on_barrier(decoder, test_barrier, space, decoder.term(1), decoder.operand(0, ptx::k_pred),
                    decoder.operand(2, has_parity ? ptx::k_u32 : ptx::k_u64))
        .options = {has_parity};
  } else if (decoder.take("inval")) {
    emit_on_barrier(decoder, initialise_barrier, space, decoder.term(0), unused,
                    decoder.constant(0, ptx::k_u32));
  } else {
    const std::string_view mode = decoder.take_any({"init", "expect_tx", "complete_tx"});
    emit_on_barrier(decoder, mode == "init" ? initialise_barrier : update_barrier, space,
                    decoder.term(0), unused, decoder.operand(1, ptx::k_u32))
        .options = {mode == "expect_tx" ? 1 : k_completes_bytes, false};
    Decoder::expect(!mode.empty());
  }
  return true;
}

}  // namespace simulator
