// What the families that access memory have in common.
#pragma once

#include "tests/simulator/core/addressing.hpp"
#include "tests/simulator/instructions/decoder.hpp"

namespace simulator {

// For an instruction from Decoder::emit_access.
Row<u64> addresses_of(const Warp& warp, const Instruction& instruction);

// Takes the modifiers of ordering, scope and caching. Returns whether other threads may access the
// same memory meanwhile.
bool take_memory_modifiers(Decoder& decoder);

// Tells the program how finely races in shared memory must be tracked.
void note_access_size(Decoder& decoder, ptx::Space space, u32 bytes);

// To store what is there already changes nothing, so it is no race.
void store_lane(Warp& warp, const Places& places, u32 lane, std::string_view bytes, bool is_atomic);

Instruction& emit_load_or_store(Decoder& decoder, bool loads);
// cp.async and its groups.
void decode_async_copy(Decoder& decoder);
// st.async.
void decode_async_store(Decoder& decoder);

}  // namespace simulator
