// Launches the kernel for a call. Every choice that this can make must be among op.toml's variants.
#pragma once

#include "problem.h"
#include "rowwise/launch.h"

namespace opkiln::softmax::gpu {

template <class Call>
void launch(const Context& context, const Call& call, Type type, bool aligned, i64 tensors_read,
            const char* fast_kernel, const char* streaming_kernel) {
  constexpr i64 k_most_threads = 1024;
  const i32 elements = pack_elements(type, call.width, aligned);
  const i64 packs = call.width / elements;
  const i32 share = elements == 1 ? 8 : (packs <= k_warp ? 1 : 4);
  if (type == Type::float64 || packs > share * k_most_threads) {
    KernelName name(streaming_kernel);
    name << (type == Type::float64 ? type : Type::float32);
    context.launch(name.finish(), row_grid(call.rows, streaming_block(call.width)), call,
                   aligned && call.width % k_chunk == 0);
    return;
  }
  KernelName name(fast_kernel);
  name << type << elements << share;
  context.launch(name.finish(), row_grid(call.rows, block_for(packs, share, 128)), call,
                 lookahead_rows(context.gpu, tensors_read * call.width * size_of(type)));
}

inline void forward(const Context& context, const Forward& call) {
  const Visibility& seen = call.visibility;
  const u64 mask_offsets =
      reinterpret_cast<u64>(seen.mask) | seen.strides[0] | seen.strides[1] | seen.strides[2];
  const bool aligned =
      start_at_packs(call.x, call.y) && mask_offsets % (k_pack_bytes / size_of(call.x.type)) == 0;
  launch(context, call, call.x.type, aligned, 1, "softmax::forward", "softmax::stream_forward");
}

inline void backward(const Context& context, const Backward& call) {
  launch(context, call, call.y.type, start_at_packs(call.dy, call.y, call.dx), 2,
         "softmax::backward", "softmax::stream_backward");
}

}  // namespace opkiln::softmax::gpu
