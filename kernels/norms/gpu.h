// Launches the kernels for a call.
#pragma once

#include "kernel_name.h"
#include "tiles.h"

namespace opkiln::norm::gpu {

constexpr i64 k_static_shared_bytes = 1024;

template <class... Arrays>
bool start_at_packs(const Arrays&... arrays) {
  return (reinterpret_cast<u64>(arrays.data) | ...) % k_pack_bytes == 0;
}

class Launcher {
 public:
  Launcher(const Context& context, bool centered, bool float64)
      : m_context(context),
        m_centered(centered),
        m_kinds(centered ? 2 : 1),
        m_real(float64 ? Type::float64 : Type::float32) {}

  void forward(const Forward& call) const {
    const bool aligned = start_at_packs(call.x, call.y, call.weight, call.bias);
    const Layout layout = layout_of(call.x.type, call.weight, call.bias, call.width, aligned);
    const bool fast = call.x.type == call.y.type && has_fast_types(layout, call.bias);
    const Tile tile = fast ? forward_tile(layout) : Tile{};
    if (tile.packs == 0) {
      KernelName name("stream_forward");
      name << m_centered << m_real;
      launch(name, row_grid(call.rows, streaming_block(call.width)), call,
             aligned && call.width % k_chunk == 0);
      return;
    }
    const i64 lookahead = has_large_cache(m_context.gpu) * k_lookahead_bytes *
                          m_context.gpu.multiprocessors / (call.width * size_of(call.x.type));
    KernelName name = fast_name("forward", layout);
    name << tile.packs << tile.threads;
    launch(name, row_grid(call.rows, tile.block(layout)), call, static_cast<i32>(lookahead));
  }

  void backward(const Backward& call) const {
    if (call.rows == 0) {
      add_partials(call, nullptr, 0);
      return;
    }
    launch_backward(call);
    if (call.from_output) {
      load_kernels_from_input(call);
    }
  }

 private:
  void launch_backward(const Backward& call) const {
    const Array bias = call.from_output ? call.bias : Array{};
    const bool aligned = start_at_packs(call.dy, call.saved, call.dx, call.weight, bias);
    const Layout layout = layout_of(call.dy.type, call.weight, bias, call.width, aligned);
    const bool fast = call.dy.type == call.saved.type && call.dy.type == call.dx.type &&
                      has_fast_types(layout, bias);
    const Tile tile = fast ? backward_tile(layout, call.from_output, m_context.gpu) : Tile{};
    if (tile.packs > 0 && resident_blocks(layout, tile) > 0) {
      fast_backward(call, layout, tile);
    } else {
      stream_backward(call, aligned && call.width % k_chunk == 0);
    }
  }

  // A CUDA graph has to work from the input where its warm-up worked from the output, and nothing
  // can be loaded during a capture.
  void load_kernels_from_input(Backward call) const {
    Launcher loader = *this;
    loader.m_only_loads = true;
    call.saved = call.dx;
    call.from_output = false;
    loader.launch_backward(call);
  }

  // A launch with an empty grid loads the kernel and runs nothing.
  template <class... Values>
  bool launch(KernelName& name, LaunchShape shape, const Values&... values) const {
    shape.grid.x = m_only_loads ? 0 : shape.grid.x;
    return m_context.launch(name.finish(), shape, values...);
  }

  // Null after a failure. What only loads needs no memory, so any address serves it.
  void* partials_for(const Backward& call, i64 bytes) const {
    return m_only_loads ? call.dx.data : m_context.workspace(bytes);
  }

  static Layout layout_of(Type type, const Array& weight, const Array& bias, i64 width,
                          bool aligned) {
    const Type of_bias = bias.data != nullptr ? bias.type : type;
    const i64 widest = k_pack_bytes / size_of(type);
    const i64 elements = aligned && width % widest == 0 ? widest : 1;
    return {type, weight.data != nullptr ? weight.type : of_bias, static_cast<i32>(elements),
            width / elements};
  }

  bool has_fast_types(const Layout& layout, const Array& bias) const {
    return m_real == Type::float32 && (bias.data == nullptr || bias.type == layout.parameters) &&
           (layout.is_uniform() || layout.parameters == Type::float32);
  }

  KernelName fast_name(const char* kernel, const Layout& layout) const {
    KernelName name(kernel);
    name << m_centered << layout.activations << layout.parameters << layout.elements;
    return name;
  }

  static LaunchShape row_grid(i64 rows, Dim3 block) {
    return {{static_cast<u32>(ceil_div(rows, block.y))}, block};
  }

  static Dim3 streaming_block(i64 width) {
    return block_for(smaller(ceil_div(width, k_chunk), 2L * k_streaming_threads), 2, 128);
  }

  // The dynamic shared memory that add_across_rows needs.
  u32 bytes_to_add(Dim3 block, i64 sums) const {
    return static_cast<u32>(block.y / 2 * sums * block.x * size_of(m_real));
  }

  u32 column_sum_bytes(const Layout& layout, const Tile& tile) const {
    const Dim3 block = tile.block(layout);
    const i64 sums = (tile.packs - tile.kept) * m_kinds * layout.elements * block.x * block.y;
    return bytes_to_add(block, layout.elements) + static_cast<u32>(sums * sizeof(float));
  }

  // How many of the backward kernel's blocks a multiprocessor has room for.
  i64 resident_blocks(const Layout& layout, const Tile& tile) const {
    const Dim3 block = tile.block(layout);
    return smaller(
        tile.threads / (block.x * block.y),
        m_context.gpu.max_shared_bytes / (column_sum_bytes(layout, tile) + k_static_shared_bytes));
  }

  void fast_backward(const Backward& call, const Layout& layout, const Tile& tile) const {
    const Dim3 block = tile.block(layout);
    const i64 room = resident_blocks(layout, tile) * m_context.gpu.multiprocessors;
    const i64 teams = smaller(ceil_div(call.rows, block.y), larger(room / tile.team_size, 1));
    void* partials = nullptr;
    if (has_column_sums(call)) {
      partials = partials_for(call, partial_bytes(call, teams));
      if (partials == nullptr) {
        return;
      }
    }
    KernelName name = fast_name(tile.team_size == 2 ? "paired_backward" : "backward", layout);
    name << tile.packs << tile.kept << tile.threads << call.from_output;
    const LaunchShape shape{
        {static_cast<u32>(teams * tile.team_size)}, block, column_sum_bytes(layout, tile)};

    const bool prefetches = has_large_cache(m_context.gpu) && (m_centered || !tile.crowds_cache());
    if (launch(name, shape, call, partials, prefetches)) {
      add_partials(call, partials, teams);
    }
  }

  void stream_backward(const Backward& call, bool aligned) const {
    const i64 chunks = ceil_div(call.width, k_chunk);
    const Dim3 block = block_for(smaller(chunks, k_warp), 1, k_column_threads);
    const i64 column_blocks = ceil_div(chunks, block.x);
    const i64 parts = smaller(ceil_div(call.rows, block.y),
                              ceil_div(8L * m_context.gpu.multiprocessors, column_blocks));
    char* partials = nullptr;
    char* residuals = nullptr;
    if (has_column_sums(call)) {
      const i64 residual_bytes = m_centered ? call.rows * size_of(m_real) : 0;
      partials =
          static_cast<char*>(partials_for(call, partial_bytes(call, parts) + residual_bytes));
      if (partials == nullptr) {
        return;
      }
      residuals = m_centered ? partials + partial_bytes(call, parts) : nullptr;
    }

    KernelName rows_name("stream_backward");
    rows_name << m_centered << m_real;
    const LaunchShape rows_shape = row_grid(call.rows, streaming_block(call.width));
    if (!launch(rows_name, rows_shape, call, aligned, residuals) || partials == nullptr) {
      return;
    }
    KernelName columns_name("stream_columns");
    columns_name << m_centered << m_real;
    const LaunchShape columns_shape{{static_cast<u32>(column_blocks), static_cast<u32>(parts)},
                                    block,
                                    bytes_to_add(block, m_kinds * k_chunk)};
    if (launch(columns_name, columns_shape, call, aligned, residuals, partials)) {
      add_partials(call, partials, parts);
    }
  }

  i64 partial_bytes(const Backward& call, i64 parts) const {
    return parts * m_kinds * call.width * size_of(m_real);
  }

  void add_partials(const Backward& call, const void* partials, i64 parts) const {
    if (!has_column_sums(call)) {
      return;
    }
    const Dim3 block{k_warp, static_cast<u32>(smaller(
                                 power_of_two_from(ceil_div(parts, k_parts_in_flight)), 32))};
    const Dim3 grid{static_cast<u32>(ceil_div(call.width, k_warp)), static_cast<u32>(m_kinds)};
    KernelName name("add_partials");
    name << m_real;
    launch(name, {grid, block, bytes_to_add(block, 1)}, partials, static_cast<i32>(parts),
           call.width, call.dweight, call.dbias);
  }

  const Context& m_context;
  bool m_centered;
  i64 m_kinds;  // Of sums for each column: the weight's gradient, and the bias's.
  Type m_real;
  bool m_only_loads = false;
};

}  // namespace opkiln::norm::gpu
