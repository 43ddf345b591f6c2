// One kernel applies any rule to a batch of tensors. It chooses dtypes at run time, so there is
// little to compile and a list may mix them. The usual cases have loops of their own within it.
#include "dither.h"
#include "jobs.h"
#include "rowwise/block.cuh"
#include "tile.cuh"

namespace opkiln {

struct Combine {
  Reduction reduction;

  template <class T>
  OPKILN_DEVICE T operator()(T a, T b) const {
    return combine(reduction, a, b);
  }
};

// A block for each tensor, so that each reads its parameters at one address and none diverges.
template <class Rule>
__global__ void prepare(const Rule rule, const StepNumbers numbers) {
  const Position position{numbers.first + blockIdx.x,
                          numbers.steps[blockIdx.x].get() + numbers.increment};
  auto* const coefficients =
      static_cast<Coefficients<Rule>*>(numbers.coefficients) + position.index;
  // Wide loads take in the padding too, which checkers would report if it were never written.
  *reinterpret_cast<Pack<u32, sizeof *coefficients / 4>*>(coefficients) = {};
  __syncthreads();
  *coefficients = {rule.template prepare<float>(position), numbers.skip.get() != 0,
                   u32(i64(position.step_number)), rule.template prepare<double>(position)};
}

OPKILN_DEVICE const PackedItem& item_of_block(const Batch& batch) {
  int low = 0;
#pragma unroll 1
  for (int high = batch.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.items[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return batch.items[low];
}

// A thread's part in one block of one item.
template <class Rule, class S>
class BlockUpdate {
 public:
  OPKILN_DEVICE BlockUpdate(const PackedItem& item, const Coefficients<Rule>& coefficients)
      : m_item(item),
        m_step(step_of(coefficients, S())),
        m_step_number(coefficients.step_number),
        m_begin(i64(blockIdx.x - item.first_block) * k_block_elements),
        m_size(item.size - m_begin < k_block_elements ? int(item.size - m_begin)
                                                      : k_block_elements) {}

  OPKILN_DEVICE void run(S (&totals)[2]) const {
#pragma unroll 1
    for (int done = update_whole_tiles(totals); done < m_size; done += Tile<S>::k_size) {
      const int mine = done + threadIdx.x;
      update_tile(m_item, Elements<S>{m_begin + mine, m_size - mine}, totals);
    }
  }

 private:
  using Step = typename Rule::template Step<S>;

  static OPKILN_DEVICE Step step_of(const Coefficients<Rule>& all, float) { return all.narrow; }
  static OPKILN_DEVICE Step step_of(const Coefficients<Rule>& all, double) { return all.wide; }

  // Returns how many of the block's elements it did. Each call of update_packs becomes a loop of
  // its own, and one for a constant arrangement has no choices left in it.
  OPKILN_DEVICE int update_whole_tiles(float (&totals)[2]) const {
    const Arrangement given = m_item.arrangement;
    constexpr u32 needed = (Rule::k_reads | Rule::k_writes) & ~(k_copy | k_unscaled | k_extra);
    const Arrangement wide = Arrangement().with(needed, Format::float32);
    const Arrangement narrow = Arrangement().with(needed, Format::bfloat16);
    const Arrangement dithering = narrow.with_modes(k_dithers);
    const Arrangement masters = Arrangement()
                                    .with(needed & ~k_g, Format::float32)
                                    .with(k_g | k_copy, Format::bfloat16)
                                    .with_modes(k_follows);
    const int size = given.is_aligned() ? m_size - m_size % Tile<float>::k_size : 0;
    if (given == narrow) {
      update_packs(narrow, size, totals);
    } else if (given == wide) {
      update_packs(wide, size, totals);
    } else if ((Rule::k_modes & k_dithers) != 0 && given == dithering) {
      update_packs(dithering, size, totals);
    } else if ((Rule::k_modes & k_follows) != 0 && given == masters) {
      update_packs(masters, size, totals);
    } else {
      update_packs(given, size, totals);
    }
    return size;
  }

  OPKILN_DEVICE int update_whole_tiles(double (& /*totals*/)[2]) const { return 0; }

  OPKILN_DEVICE void update_packs(Arrangement arrangement, int size, float (&totals)[2]) const {
    PackedItem item = m_item;
    item.arrangement = arrangement;
    const bool has_16_bits = arrangement.in_16_bits(~0U) != 0;
    const int mine = threadIdx.x * 8 - (has_16_bits ? 0 : threadIdx.x % k_warp_size * 4);
#pragma unroll 1
    for (int done = 0; done < size; done += Tile<float>::k_size) {
      update_tile(item, Packs{m_begin + done + mine, has_16_bits ? 1 : k_warp_size}, totals);
    }
  }

  template <class Mover>
  OPKILN_DEVICE void update_tile(const PackedItem& item, const Mover& mover, S (&totals)[2]) const {
    const Arrangement arrangement = item.arrangement;
    const bool follows = arrangement.has_mode(Rule::k_modes & k_follows);
    Tile<S> tile = {};
    mover.load(item, Rule::k_reads | (follows ? k_copy : 0), tile);
    if (follows) {
#pragma unroll
      for (S(&x)[k_slots] : tile.x) {
        const bool agrees = rounded_to(arrangement, k_copy, x[Operand::p]) == x[Operand::copy];
        x[Operand::p] = agrees ? x[Operand::p] : x[Operand::copy];
      }
    }
#pragma unroll
    for (int i = 0; i < Tile<S>::k_width; ++i) {
      S* const x = tile.x[i];
      m_step(x);
      totals[0] = combine(Rule::k_reduction, totals[0], mover.holds(i) ? x[k_first_term] : S(0));
      totals[1] = combine(Rule::k_reduction, totals[1], mover.holds(i) ? x[k_second_term] : S(0));
    }
    if (arrangement.has_mode(Rule::k_modes & k_dithers)) {
      const u32 seed = seed_of(item.identity, m_step_number);
#pragma unroll
      for (int i = 0; i < Tile<S>::k_width; ++i) {
        S* const x = tile.x[i];
        const u32 noise =
            noise_at(seed, mover.element(i), bit_cast<u32>(float(x[Operand::unscaled])));
#pragma unroll
        for (int operand = 0; operand < k_max_operands; ++operand) {
          if (has(arrangement.in(Format::bfloat16, k_dithered), operand)) {
            x[operand] = dithered_number(operand, float(x[operand]), noise);
          }
        }
      }
    }
    mover.store(item, Rule::k_writes & ~k_copy, tile);
    if ((Rule::k_writes & k_copy) != 0 && arrangement.has_any(k_copy)) {
#pragma unroll
      for (S(&x)[k_slots] : tile.x) {
        x[Operand::copy] = rounded_to(arrangement, k_p, x[Operand::p]);
      }
      mover.store(item, k_copy, tile);
    }
  }

  const PackedItem& m_item;
  Step m_step;
  u32 m_step_number;
  i64 m_begin;
  int m_size;
};

// With two moments, the loop for any arrangement would take the registers of two more blocks.
template <class Rule>
constexpr int k_resident_blocks = (Rule::k_reads & k_m) != 0 && (Rule::k_reads & k_v) != 0 ? 6 : 0;

template <class Rule, class S>
__global__ void __launch_bounds__(k_block_threads, k_resident_blocks<Rule>)
    update(const Batch batch) {
  const PackedItem& item = item_of_block(batch);
  const auto coefficients = static_cast<const Coefficients<Rule>*>(batch.coefficients)[item.index];
  if (coefficients.is_skipped) {
    return;
  }
  S totals[2] = {};
  BlockUpdate<Rule, S>(item, coefficients).run(totals);
  if (Rule::k_reduction == Reduction::check) {
    batch.flags.note({totals[0], 0});
  } else if (Rule::k_reduction != Reduction::none) {
    rowwise::RowReduction<S, Combine>({Rule::k_reduction})(totals);
    if (threadIdx.x == 0) {
      batch.partials[blockIdx.x] = {totals[0], totals[1]};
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
  double sums[2] = {totals.first, totals.second};
  rowwise::RowReduction<double, Combine>({ranges.reduction})(sums);
  if (threadIdx.x == 0) {
    ranges.out[blockIdx.x] = {sums[0], sums[1]};
    ranges.flags.note({sums[0], sums[1]});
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
