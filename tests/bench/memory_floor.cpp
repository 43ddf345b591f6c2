// Adam's memory traffic with next to no arithmetic: it reads four arrays and writes three.
#include <opkiln/op.h>

using opkiln::i64;
using opkiln::u32;

extern "C" void touch(const opkiln::Context& context, opkiln::Tensor& p, const opkiln::Tensor& g,
                      opkiln::Tensor& m, opkiln::Tensor& v, u32 mask, bool prefetches) {
  using Line = u32 __attribute__((vector_size(64), aligned(4)));
  constexpr i64 k_chunk = 2048;
  constexpr i64 k_ahead = 32;
  const i64 lines = p.numel() * p.dtype.bytes() / static_cast<i64>(sizeof(Line));
  context.parallel_for((lines + k_chunk - 1) / k_chunk, [&](i64 chunk, int /*thread*/) {
    Line* const arrays[] = {static_cast<Line*>(p.data), static_cast<Line*>(m.data),
                            static_cast<Line*>(v.data)};
    const Line* const input = static_cast<const Line*>(g.data);
    const i64 end = (chunk + 1) * k_chunk < lines ? (chunk + 1) * k_chunk : lines;
    for (i64 line = chunk * k_chunk; line < end; ++line) {
      const Line change = input[line] & mask;
      for (Line* array : arrays) {
        array[line] ^= change;
        if (prefetches) {
          __builtin_prefetch(array + line + k_ahead);
        }
      }
      if (prefetches) {
        __builtin_prefetch(input + line + k_ahead);
      }
    }
  });
}
