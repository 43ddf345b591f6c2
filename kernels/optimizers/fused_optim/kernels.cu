// One kernel applies any rule to a batch of tensors. It chooses dtypes at run time: the choice is
// the same throughout a block and hides behind the memory traffic, and there is little to compile.
#include "dither.h"
#include "jobs.h"
#include "tile.cuh"

namespace opkiln {

struct Combine {
  Reduction reduction;

  template <class T>
  OPKILN_DEVICE T operator()(T a, T b) const {
    return combine(reduction, a, b);
  }
};

// What one thread works out for its whole block.
template <class Rule, class S>
struct Share {
  int slot;  // Of its item in the batch.
  typename Rule::template Step<S> step;
  i64 begin;
  int size;
  u32 seed;
  bool is_skipped;
  bool is_aligned;
  bool has_16_bits;

  OPKILN_DEVICE void find(const Rule& rule, const Batch& batch) {
    is_skipped = batch.flags.skip.get() != 0;
    int low = 0;
    for (int high = batch.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (batch.first_blocks[middle] <= blockIdx.x ? low : high) = middle;
    }
    slot = low;
    const Item& item = batch.items[low];
    begin = i64(blockIdx.x - batch.first_blocks[low]) * k_block_elements;
    size = item.size - begin < k_block_elements ? int(item.size - begin) : k_block_elements;
    u64 address_bits = 0;
    has_16_bits = false;
#pragma unroll
    for (int operand = 0; operand < k_max_operands; ++operand) {
      address_bits |= reinterpret_cast<u64>(item.data[operand]);
      has_16_bits |= bytes_of(item.formats[operand]) == 2;
    }
    is_aligned = address_bits % k_pack_bytes == 0;
    seed = (item.modes & Rule::k_modes & k_dithers) != 0 ? seed_of(item) : 0;
    step = rule.template prepare<S>(item);
  }
};

template <class Rule, class S, class Mover>
OPKILN_DEVICE void update_tile(const Share<Rule, S>& share, const Item& item, const Mover& mover,
                               S (&totals)[2]) {
  Tile<S> tile = {};
  const u32 modes = item.modes & Rule::k_modes;
  mover.load(item, Rule::k_reads | ((modes & k_follows) != 0 ? k_copy : 0), tile);
  if ((modes & k_follows) != 0) {
#pragma unroll
    for (int i = 0; i < Tile<S>::k_width; ++i) {
      S* const x = tile.x[i];
      const bool agrees =
          rounded_to(item.formats[Operand::copy], x[Operand::p]) == x[Operand::copy];
      x[Operand::p] = agrees ? x[Operand::p] : x[Operand::copy];
    }
  }
#pragma unroll
  for (int i = 0; i < Tile<S>::k_width; ++i) {
    S* const x = tile.x[i];
    share.step(x);
    totals[0] = combine(Rule::k_reduction, totals[0], mover.holds(i) ? x[k_first_term] : S(0));
    totals[1] = combine(Rule::k_reduction, totals[1], mover.holds(i) ? x[k_second_term] : S(0));
  }
  if ((modes & k_dithers) != 0) {
#pragma unroll
    for (int i = 0; i < Tile<S>::k_width; ++i) {
      const u32 noise =
          noise_at(share.seed, u32(mover.element(i)), bits_of(float(tile.x[i][Operand::unscaled])));
#pragma unroll
      for (int operand = 0; operand < k_max_operands; ++operand) {
        tile.x[i][operand] = dithered(item, operand, tile.x[i][operand], noise);
      }
    }
  }
  mover.store(item, Rule::k_writes & ~k_copy, tile);
  if ((Rule::k_writes & k_copy) != 0 && item.formats[Operand::copy] != Format::none) {
#pragma unroll
    for (int i = 0; i < Tile<S>::k_width; ++i) {
      tile.x[i][Operand::copy] = rounded_to(item.formats[Operand::p], tile.x[i][Operand::p]);
    }
    mover.store(item, k_copy, tile);
  }
}

// Returns how many of the block's elements it did.
template <class Rule>
OPKILN_DEVICE int update_packs(const Share<Rule, float>& share, const Item& item,
                               float (&totals)[2]) {
  const int size = share.is_aligned ? share.size - share.size % Tile<float>::k_size : 0;
  const int lane = threadIdx.x % k_warp_size;
  const int mine = threadIdx.x * 8 - (share.has_16_bits ? 0 : lane * 4);
#pragma unroll 1
  for (int done = 0; done < size; done += Tile<float>::k_size) {
    const Packs packs{share.begin + done + mine, share.has_16_bits ? 1 : k_warp_size};
    update_tile(share, item, packs, totals);
  }
  return size;
}

template <class Rule>
OPKILN_DEVICE int update_packs(const Share<Rule, double>& /*share*/, const Item& /*item*/,
                               double (& /*totals*/)[2]) {
  return 0;
}

template <class Rule, class S>
__global__ void __launch_bounds__(k_block_threads) update(const Rule rule, const Batch batch) {
  __shared__ Share<Rule, S> share;
  if (threadIdx.x == 0) {
    share.find(rule, batch);
  }
  __syncthreads();
  if (share.is_skipped) {
    return;
  }
  // Pointers read from the parameters, not from shared memory, are known to be global.
  const Item& item = batch.items[share.slot];
  S totals[2] = {};
#pragma unroll 1
  for (int done = update_packs(share, item, totals); done < share.size; done += Tile<S>::k_size) {
    const int mine = done + threadIdx.x;
    update_tile(share, item, Elements<S>{share.begin + mine, share.size - mine}, totals);
  }
  if (Rule::k_reduction == Reduction::check) {
    batch.flags.note({totals[0], 0});
  } else if (Rule::k_reduction != Reduction::none) {
    const Combine combine{Rule::k_reduction};
    const Totals of_block{block_reduce(totals[0], combine), block_reduce(totals[1], combine)};
    if (threadIdx.x == 0) {
      batch.partials[blockIdx.x] = of_block;
    }
  }
}

__global__ void __launch_bounds__(k_block_threads) gather(const Ranges ranges) {
  // Another block may raise the flag meanwhile, and a barrier needs all threads to agree.
  const bool is_skipped = ranges.flags.skip.get() != 0;
  const u32 end = is_skipped ? 0 : ranges.bounds[blockIdx.x + 1];
  Totals totals{0, 0};
  for (u32 at = ranges.bounds[blockIdx.x] + threadIdx.x; at < end; at += k_block_threads) {
    totals = combine(ranges.reduction, totals, ranges.in[at]);
  }
  const Combine combine{ranges.reduction};
  totals = {block_reduce(totals.first, combine), block_reduce(totals.second, combine)};
  if (threadIdx.x == 0) {
    ranges.out[blockIdx.x] = totals;
    ranges.flags.note(totals);
  }
}

template <class Job>
__global__ void __launch_bounds__(k_block_threads) each(const Job job, i64 count) {
  const i64 index = i64(blockIdx.x) * k_block_threads + threadIdx.x;
  if (index < count) {
    job(index);
  }
}

}  // namespace opkiln
