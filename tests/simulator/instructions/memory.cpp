// Loads and stores. After the address come the elements' registers. The options are the count of
// elements, whether they are signed, whether other threads may access them meanwhile, and their
// bytes.
#include "tests/simulator/instructions/memory.hpp"

#include <algorithm>

#include "tests/simulator/instructions/lanewise.hpp"

namespace simulator {
namespace {

constexpr u32 k_most_elements = 8;

template <class Element>
void set_elements(Warp& warp, Operand target, const Row<Element>& elements, bool is_signed) {
  using Signed = std::make_signed_t<Element>;
  if constexpr (sizeof(Element) >= 4) {
    if (target.slot_size == sizeof(Element)) {
      warp.set(target, elements);
      return;
    }
  }
  Row<u64> values;
  for (u32 lane = 0; lane < k_warp_size; ++lane) {
    values[lane] =
        is_signed ? static_cast<u64>(static_cast<Signed>(elements[lane])) : elements[lane];
  }
  warp.set_any(target, values);
}

template <class Element>
void load_elements(Warp& warp, const Instruction& instruction) {
  const u32 count = instruction.options[0];
  const bool is_polled = instruction.options[2] != 0;
  const Places places(warp, instruction.space, addresses_of(warp, instruction),
                      count * sizeof(Element), Access::read);
  for_each_lane(places.in_shared_memory(),
                [&](u32 lane) { places.note_access(lane, Access::read, is_polled); });
  places.require_initialised(instruction.used_words);
  for (u32 element = 0; element < count; ++element) {
    Row<Element> values;
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      values[lane] = load<Element>(places[lane] + element * sizeof(Element));
    }
    set_elements(warp, instruction.operands[element + 1], values, instruction.options[1] != 0);
  }
  if (is_polled) {
    warp.yield(warp.index() + 1);
  }
}

// Most kernels begin with many of these, which need none of the checks.
template <class Element>
void load_kernel_parameter(Warp& warp, const Instruction& instruction) {
  const char* place = warp.grid.launch.parameters.data() + (instruction.offset - k_param_window);
  for (u32 element = 0; element < instruction.options[0]; ++element) {
    Row<Element> values;
    values.fill(load<Element>(place + element * sizeof(Element)));
    set_elements(warp, instruction.operands[element + 1], values, instruction.options[1] != 0);
  }
}

template <class Element>
void store_elements(Warp& warp, const Instruction& instruction) {
  const u32 count = instruction.options[0];
  const Places places(warp, instruction.space, addresses_of(warp, instruction),
                      count * sizeof(Element), Access::write);
  Row<std::array<Element, k_most_elements>> data;
  for (u32 element = 0; element < count; ++element) {
    const Row<u64> values = warp.get_any(instruction.operands[element + 1]);
    for (u32 lane = 0; lane < k_warp_size; ++lane) {
      data[lane][element] = static_cast<Element>(values[lane]);
    }
  }
  for_each_lane(warp.active, [&](u32 lane) {
    const char* bytes = reinterpret_cast<const char*>(&data[lane]);
    store_lane(warp, places, lane, {bytes, count * sizeof(Element)}, instruction.options[2] != 0);
  });
}

template <class Choose>
Handler for_element(Type type, const Choose& choose) {
  const u32 size = type.size();
  return size == 1   ? choose(u8{})
         : size == 2 ? choose(u16{})
         : size == 4 ? choose(u32{})
                     : choose(u64{});
}

bool is_within_kernel_parameter(Decoder& decoder, const Term& address, u32 bytes) {
  const std::optional<Range> variable = decoder.linker.find_variable(address.name);
  return variable && variable->begin >= k_param_window &&
         variable->holds(variable->begin + address.value, bytes);
}

}  // namespace

Instruction& emit_load_or_store(Decoder& decoder, bool loads) {
  const bool is_concurrent = take_memory_modifiers(decoder);
  const ptx::Space space = decoder.take_space();
  const u32 count = decoder.take("v2") ? 2 : decoder.take("v4") ? 4 : decoder.take("v8") ? 8 : 1;
  const Type type = decoder.take_type();
  const Term& address = decoder.term(loads ? 1 : 0);
  const Term& data = decoder.term(loads ? 0 : 1);
  const bool is_parameter = space == ptx::Space::param &&
                            is_within_kernel_parameter(decoder, address, count * type.size());
  const Handler handler = for_element(type, [&]<class Element>(Element) -> Handler {
    return !loads         ? store_elements<Element>
           : is_parameter ? load_kernel_parameter<Element>
                          : load_elements<Element>;
  });
  Decoder::expect(count == (data.is_list() ? data.items.size() : 1) && type != ptx::k_pred);
  Instruction& instruction = decoder.emit_access(handler, space, address);
  instruction.options = {count, type.is_signed(), is_concurrent, count * type.size()};
  for (u32 element = 0; element < count; ++element) {
    const Term& term = data.is_list() ? data.items[element] : data;
    instruction.operands[element + 1] = decoder.wide_operand(term, type);
    if (decoder.linker.is_named_again(term.name)) {
      instruction.used_words |= (type.size() == 8 ? 3U : 1U) << element * type.size() / 4;
    }
  }
  note_access_size(decoder, space, count * type.size());
  decoder.linker.program.polls_global_memory |=
      loads && is_concurrent && space <= ptx::Space::global;
  return instruction;
}

Row<u64> addresses_of(const Warp& warp, const Instruction& instruction) {
  const u64 mask = instruction.operands[0].slot_size == sizeof(u64) ? ~u64{0} : ~u32{0};
  Row<u64> addresses = warp.get_any(instruction.operands[0]);
  for (u64& address : addresses) {
    address = (address + instruction.offset) & mask;
  }
  return addresses;
}

bool take_memory_modifiers(Decoder& decoder) {
  decoder.take_all({"weak",
                    "cta",
                    "cluster",
                    "gpu",
                    "sys",
                    "nc",
                    "ca",
                    "cg",
                    "cs",
                    "lu",
                    "wb",
                    "wt",
                    "L1::evict_normal",
                    "L1::evict_unchanged",
                    "L1::evict_first",
                    "L1::evict_last",
                    "L1::no_allocate",
                    "L2::evict_normal",
                    "L2::evict_first",
                    "L2::evict_last",
                    "L2::64B",
                    "L2::128B",
                    "L2::256B",
                    "L2::cache_hint"});
  return !decoder.take_any({"volatile", "cv", "relaxed", "acquire", "release", "acq_rel"}).empty();
}

void note_access_size(Decoder& decoder, ptx::Space space, u32 bytes) {
  if (space == ptx::Space::shared || space == ptx::Space::generic) {
    u32& narrowest = decoder.linker.program.narrowest_shared_access;
    narrowest = std::min(narrowest, bytes);
  }
}

void store_lane(Warp& warp, const Places& places, u32 lane, std::string_view bytes,
                bool is_atomic) {
  if (std::memcmp(places[lane], bytes.data(), bytes.size()) != 0) {
    places.note_access(lane, Access::write, is_atomic);
    std::memcpy(places[lane], bytes.data(), bytes.size());
    warp.grid.has_progressed = true;
  }
}

bool decode_memory(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "st" && decoder.take("async")) {
    decode_async_store(decoder);
  } else if (name == "ld" || name == "ldu" || name == "st") {
    emit_load_or_store(decoder, name != "st");
  } else if (name == "cp" && decoder.take("async")) {
    decode_async_copy(decoder);
  } else if (name == "prefetch" || name == "createpolicy") {
    // A prefetch of any address is harmless, and nothing reads a policy.
    decoder.take_space();
    take_memory_modifiers(decoder);
    decoder.take_all({"L1", "L2", "fractional", "b64"});
    decoder.emit([](Warp&, const Instruction&) {});
  } else {
    return false;
  }
  return true;
}

}  // namespace simulator
