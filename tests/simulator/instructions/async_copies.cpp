// cp.async. Its target is poison until the thread has waited for it, so a missing wait shows.
#include "tests/simulator/instructions/lanewise.hpp"
#include "tests/simulator/instructions/memory.hpp"

namespace simulator {
namespace {

// Reads the source, of which the second operand says how many bytes count. The option is the size.
void fetch_for_copy(Warp& warp, const Instruction& instruction) {
  const Row<u64> addresses = addresses_of(warp, instruction);
  const u32* counted = warp.slots<u32>(instruction.operands[1]);
  const u32 size = instruction.options[0];
  const Lanes copying = warp.active;
  for_each_lane(copying, [&](u32 lane) {
    std::string bytes(size, '\0');
    warp.active = 1U << lane;
    require(counted[lane] <= size, CUDA_ERROR_ILLEGAL_INSTRUCTION, "the source is too large");
    Row<u64> next = addresses;
    const u32 step = counted[lane] == size ? size : 1;
    for (u32 at = 0; at < counted[lane]; at += step, next[lane] += step) {
      const Places source(warp, ptx::Space::global, next, step, Access::read);
      std::memcpy(&bytes[at], source[lane], step);
    }
    warp.async_copies.push_back({.lane = lane, .bytes = std::move(bytes)});
  });
}

// Follows fetch_for_copy, and gives its copies their targets.
void aim_copy(Warp& warp, const Instruction& instruction) {
  const Row<u64> addresses = addresses_of(warp, instruction);
  const Places places(warp, ptx::Space::shared, addresses, instruction.options[0], Access::write);
  auto copy = warp.async_copies.end() - std::popcount(warp.active);
  for_each_lane(warp.active, [&](u32 lane) {
    (copy++)->address = addresses[lane];
    places.note_access(lane, Access::write, false);
    poison(places[lane], instruction.options[0]);
  });
}

void commit_copies(Warp& warp, const Instruction& /*instruction*/) {
  for (AsyncCopy& copy : warp.async_copies) {
    copy.groups_since += has_lane(warp.active, copy.lane) ? 1 : 0;
  }
}

// The option is how many groups may stay outstanding.
void wait_for_copies(Warp& warp, const Instruction& instruction) {
  std::erase_if(warp.async_copies, [&](const AsyncCopy& copy) {
    const bool is_due =
        has_lane(warp.active, copy.lane) && copy.groups_since > instruction.options[0];
    if (is_due) {
      SharedMemory& shared = warp.block.shared;
      char* place = shared.locate(copy.address, copy.bytes.size());
      if (warp.grid.launch.checks.races) {
        shared.note_access(warp, copy.lane, place, copy.bytes.size(), Access::write, false);
      }
      copy.bytes.copy(place, copy.bytes.size());
    }
    return is_due;
  });
}

}  // namespace

void decode_async_copy(Decoder& decoder) {
  if (decoder.take("commit_group")) {
    decoder.emit(commit_copies);
  } else if (decoder.take("wait_group")) {
    decoder.emit(wait_for_copies).options = {static_cast<u32>(decoder.term(0).value)};
  } else if (decoder.take("wait_all")) {
    decoder.emit(commit_copies);
    decoder.emit(wait_for_copies);
  } else {
    const bool has_size = decoder.count() > (decoder.take("L2::cache_hint") ? 4 : 3);
    take_memory_modifiers(decoder);
    Decoder::expect(decoder.take_space() == ptx::Space::shared && decoder.take("global"));
    const auto size = static_cast<u32>(decoder.term(2).value);
    const Operand counted = decoder.operand(has_size ? 3 : 2, ptx::k_u32);
    Instruction& fetch = decoder.emit_access(fetch_for_copy, ptx::Space::global, decoder.term(1));
    fetch.operands[1] = counted;
    fetch.options = {size};
    decoder.emit_access(aim_copy, ptx::Space::shared, decoder.term(0)).options = {size};
  }
}

}  // namespace simulator
