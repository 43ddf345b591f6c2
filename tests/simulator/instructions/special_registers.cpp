// %tid.x and the like.
#include "tests/simulator/core/grid.hpp"
#include "tests/simulator/instructions/decoder.hpp"

namespace simulator {
namespace {

using ReadSpecial = u64(const Warp& warp, u32 lane, u32 axis);

struct SpecialRegister {
  std::string_view name;
  bool varies_by_lane;
  ReadSpecial* read;
};

const Shape& shape_of(const Warp& warp) { return warp.grid.launch.shape; }

u64 thread_index(const Warp& warp, u32 lane, u32 axis) {
  const Dim3 block = shape_of(warp).block;
  const u32 thread = warp.number * k_warp_size + lane;
  if (block.y == 1 && block.z == 1) {
    return axis == 0 ? thread : 0;
  }
  return axis == 0   ? thread % block.x
         : axis == 1 ? thread / block.x % block.y
                     : thread / (block.x * block.y);
}

// Time passes with the instructions, so that a loop which waits for it ends.
u64 time_now(const Warp& warp, u32 /*lane*/, u32 /*axis*/) {
  static u64 readings = 0;
  return warp.grid.launch.counts.warp_instructions + 1000 * ++readings;
}

#define READS(value)                                               \
  []([[maybe_unused]] const Warp& warp, [[maybe_unused]] u32 lane, \
     [[maybe_unused]] u32 axis) -> u64 { return value; }

constexpr SpecialRegister k_special_registers[] = {
    {"%tid", true, thread_index},
    {"%ntid", false, READS(shape_of(warp).block[axis])},
    {"%ctaid", false, READS(warp.block.index[axis])},
    {"%nctaid", false, READS(shape_of(warp).grid[axis])},
    {"%laneid", true, READS(lane)},
    {"%warpid", false, READS(warp.number)},
    {"WARP_SZ", false, READS(k_warp_size)},
    {"%lanemask_eq", true, READS(1U << lane)},
    {"%lanemask_lt", true, READS((1U << lane) - 1)},
    {"%lanemask_le", true, READS((2U << lane) - 1)},
    {"%lanemask_gt", true, READS(~((2U << lane) - 1))},
    {"%lanemask_ge", true, READS(~((1U << lane) - 1))},
    {"%clusterid", false, READS(warp.block.cluster.index[axis])},
    {"%nclusterid", false, READS(warp.grid.clusters[axis])},
    {"%cluster_ctaid", false, READS(warp.grid.cluster_shape.element(warp.block.rank)[axis])},
    {"%cluster_nctaid", false, READS(warp.grid.cluster_shape[axis])},
    {"%cluster_ctarank", false, READS(warp.block.rank)},
    {"%cluster_nctarank", false, READS(warp.grid.cluster_shape.volume())},
    {"%dynamic_smem_size", false, READS(shape_of(warp).dynamic_shared_bytes)},
    {"%envreg1", false, READS(warp.grid.launch.grid_workspace >> 32)},
    {"%envreg2", false, READS(static_cast<u32>(warp.grid.launch.grid_workspace))},
    {"%clock", false, time_now},
    {"%clock64", false, time_now},
    {"%globaltimer", false, time_now},
};

#undef READS

// The options are the axis, and whether it varies by lane.
void read_special_register(Warp& warp, const Instruction& instruction) {
  auto* read = instruction.function_as<ReadSpecial>();
  Row<u64> values;
  values.fill(read(warp, 0, instruction.options[0]));
  for (u32 lane = 1; instruction.options[1] != 0 && lane < k_warp_size; ++lane) {
    values[lane] = read(warp, lane, instruction.options[0]);
  }
  warp.set_any(instruction.operands[0], values);
}

}  // namespace

bool decode_special_register(Decoder& decoder, Operand target, std::string_view name) {
  const std::string_view stem = name.substr(0, name.find('.'));
  for (const SpecialRegister& special : k_special_registers) {
    if (special.name == stem) {
      Instruction& instruction = decoder.emit(read_special_register, {target});
      instruction.options = {stem == name ? 0U : name.back() - 'x', special.varies_by_lane};
      instruction.set_function(special.read);
      return true;
    }
  }
  return false;
}

}  // namespace simulator
