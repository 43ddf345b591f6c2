// The barriers of a block and of a cluster, and fences.
#include "tests/simulator/core/grid.hpp"
#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

// The operands are a result, the barrier, the count of threads and a vote. The options say whether
// it waits, and whether it is aligned.
void meet_at_barrier(Warp& warp, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const u32 lane = std::countr_zero(warp.active);
  arrive_at_barrier(warp, {.barrier = warp.slots<u32>(operands[1])[lane],
                           .expected_threads = warp.slots<u32>(operands[2])[lane],
                           .waits = instruction.options[0] != 0,
                           .is_aligned = instruction.options[1] != 0,
                           .votes = warp.predicate(operands[3])});
}

void count_votes(Warp& warp, const Instruction& instruction, const Barrier& barrier) {
  Row<u32> counts;
  counts.fill(barrier.votes);
  warp.set(instruction.operands[0], counts);
}

template <bool NeedsAll>
void judge_votes(Warp& warp, const Instruction& instruction, const Barrier& barrier) {
  const bool holds = NeedsAll ? barrier.votes == barrier.voters : barrier.votes > 0;
  warp.set_predicate(instruction.operands[0], holds ? k_all_lanes : 0);
}

void decode_block_barrier(Decoder& decoder) {
  decoder.take("cta");
  const bool is_aligned = decoder.name() == "bar" || decoder.take("aligned");
  const std::string_view mode = decoder.take_any({"sync", "arrive", "red"});
  Decoder::expect(!mode.empty());
  const bool reduces = mode == "red";
  const std::size_t first = reduces ? 1 : 0;
  const bool has_count = decoder.count() == (reduces ? 4 : 2);
  Instruction& instruction = decoder.emit(
      meet_at_barrier,
      {reduces ? decoder.operand(0, decoder.take_type()) : Operand{},
       decoder.operand(first, ptx::k_u32),
       has_count ? decoder.operand(first + 1, ptx::k_u32) : decoder.constant(0, ptx::k_u32),
       reduces ? decoder.operand(decoder.count() - 1, ptx::k_pred)
               : decoder.constant(0, ptx::k_pred)});
  instruction.options = {mode != "arrive", is_aligned};
  if (reduces) {
    instruction.set_function(decoder.take("popc")  ? count_votes
                             : decoder.take("and") ? judge_votes<true>
                             : decoder.take("or")  ? judge_votes<false>
                                                   : nullptr);
  }
}

void arrive_in_cluster(Warp& warp, const Instruction& /*instruction*/) {
  require((warp.at_cluster_barrier & warp.active) == 0, CUDA_ERROR_ILLEGAL_INSTRUCTION,
          "the thread arrives at the cluster's barrier twice without waiting");
  warp.at_cluster_barrier |= warp.active;
  warp.clock.release(warp.block.cluster.arriving);
  warp.grid.has_progressed = true;
}

void wait_in_cluster(Warp& warp, const Instruction& /*instruction*/) {
  if (!passes_cluster_barrier(warp)) {
    warp.yield(warp.index());
  }
}

}  // namespace

bool decode_synchronisation(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "barrier" && decoder.take("cluster")) {
    decoder.take_all({"aligned", "release", "relaxed", "acquire"});
    decoder.emit(decoder.take("arrive") ? arrive_in_cluster
                 : decoder.take("wait") ? wait_in_cluster
                                        : nullptr);
  } else if (name == "bar" || name == "barrier") {
    decode_block_barrier(decoder);
  } else if (name == "fence" || name == "membar" || name == "griddepcontrol") {
    // Every access is seen at once by all, and grids run one after another.
    decoder.take_all({"cta", "cluster", "gpu", "gl", "sys", "sc", "acq_rel", "acquire", "release",
                      "mbarrier_init", "proxy", "async", "shared::cta", "global", "wait",
                      "launch_dependents"});
    decoder.emit([](Warp&, const Instruction&) {});
  } else if (name == "nanosleep" && decoder.take("u32")) {
    decoder.emit([](Warp& warp, const Instruction&) { warp.yield(warp.index() + 1); });
  } else {
    return false;
  }
  return true;
}

}  // namespace simulator
