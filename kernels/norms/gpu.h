// Launches the kernels for a call.
#pragma once

#include "tiles.h"

namespace opkiln::norm::gpu {

constexpr i64 k_static_shared_bytes = 1024;

class Launcher {
 public:
  // `is_fused` says that the call has something that only the fused and streaming kernels look at.
  Launcher(const Context& context, bool float64, bool is_fused)
      : m_context(context), m_is_fused(is_fused), m_real(float64 ? Type::float64 : Type::float32) {}

  void forward(const Forward& call) const {
    const bool aligned =
        start_at_packs(call.x, call.y, call.weight, call.bias, call.residual, call.sum);
    const Array& held = call.sum.data != nullptr ? call.sum : call.x;
    Layout layout = layout_of(call, call.x, call.y, held, call.bias, aligned);
    const bool fast = has_fast_types(layout, call.bias) && is_absent_or(held.type, call.residual);
    Tile tile = !fast ? Tile{} : (m_is_fused ? fused_tile(layout) : forward_tile(layout));
    if (tile.packs == 0) {
      KernelName name("norm::stream_forward");
      name << m_real;
      launch(name, row_grid(call.rows, streaming_block(call.width)), call,
             aligned && call.width % k_chunk == 0);
      return;
    }
    split_packs(layout, tile);
    KernelName name = fast_name("norm::forward", call.affinity, layout);
    name << tile.packs << tile.threads;
    add_further_types(name, layout);
    LaunchShape shape = row_grid(call.affinity.sample_rows, tile.block(layout));
    shape.grid.y = call.affinity.samples;
    const i64 bytes =
        size_of(call.x.type) + (call.residual.data != nullptr ? size_of(held.type) : 0);
    launch(name, shape, call, lookahead_rows(m_context.gpu, call.width * bytes));
  }

  bool ask(const Question& question) const {
    KernelName name("norm::answer");
    name << Type::float64;
    return launch(name, {{1}, streaming_block(question.width)}, question);
  }

  void backward(const Backward& call) const {
    if (call.rows == 0) {
      add_partials(call, nullptr, 0, 2);
      return;
    }
    launch_backward(call);
    if (call.from_output) {
      load_kernels_from_input(call);
    }
  }

  // The GPU chooses between the saved output and `input`. The host cannot without waiting, and the
  // result must not depend on how far ahead it is.
  void backward_from_either(Backward call, const Array& input, Question question) const {
    question.answer = static_cast<i64*>(m_context.workspace(sizeof(i64)));
    if (question.answer != nullptr && ask(question)) {
      call.gate = {question.answer, true};
      launch_backward(call);
      call.gate.opens_if_invertible = call.from_output = false;
      call.saved = input;
      launch_backward(call);
    }
  }

 private:
  void launch_backward(const Backward& call) const {
    const Array bias = call.from_output ? call.bias : Array{};
    const bool aligned =
        start_at_packs(call.dy, call.saved, call.dx, call.weight, bias, call.dsum, call.dresidual);
    const Layout layout = layout_of(call, call.dx, call.dy, call.saved, bias, aligned);
    const bool fast = has_fast_types(layout, bias) && is_absent_or(layout.held, call.dsum) &&
                      is_absent_or(layout.held, call.dresidual);
    Tile tile{};
    if (fast) {
      tile =
          m_is_fused ? fused_tile(layout) : backward_tile(layout, call.from_output, m_context.gpu);
    }
    if (tile.packs > 0 && resident_blocks(layout, tile, kinds_of(call)) > 0) {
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

  template <class Call>
  static Layout layout_of(const Call& call, const Array& input, const Array& output,
                          const Array& held, const Array& bias, bool aligned) {
    const Array& parameter = call.weight.data != nullptr ? call.weight : bias;
    const Type parameters = parameter.data != nullptr ? parameter.type : input.type;
    const i32 elements = pack_elements(input.type, call.width, aligned);
    return {input.type, output.type, parameters, held.type, elements, call.width / elements};
  }

  bool has_fast_types(const Layout& layout, const Array& bias) const {
    return m_real == Type::float32 && is_absent_or(layout.parameters, bias) &&
           layout.takes(layout.parameters) && layout.takes(layout.output) &&
           (m_is_fused ? layout.takes(layout.held) : layout.held == layout.input);
  }

  static KernelName fast_name(const char* kernel, const Affinity& affinity, const Layout& layout) {
    KernelName name(kernel);
    name << affinity.centered << layout.input << layout.parameters << layout.elements;
    return name;
  }

  // A kernel's last template arguments, unless they have their defaults.
  void add_further_types(KernelName& name, const Layout& layout) const {
    if (m_is_fused || layout.output != layout.input) {
      name << layout.output;
    }
    if (m_is_fused) {
      name << layout.held;
    }
  }

  // The dynamic shared memory that add_across_rows needs.
  u32 bytes_to_add(Dim3 block, i64 sums) const {
    return static_cast<u32>(block.y / 2 * sums * block.x * size_of(m_real));
  }

  u32 column_sum_bytes(const Layout& layout, const Tile& tile, i64 kinds) const {
    const Dim3 block = tile.block(layout);
    const i64 sums = (tile.packs - tile.kept) * kinds * layout.elements * block.x * block.y;
    return bytes_to_add(block, layout.elements) + static_cast<u32>(sums * sizeof(float));
  }

  // How many of the backward kernel's blocks a multiprocessor has room for.
  i64 resident_blocks(const Layout& layout, const Tile& tile, i64 kinds) const {
    const Dim3 block = tile.block(layout);
    return smaller(tile.threads / (block.x * block.y),
                   m_context.gpu.max_shared_bytes /
                       (column_sum_bytes(layout, tile, kinds) + k_static_shared_bytes));
  }

  void fast_backward(const Backward& call, const Layout& layout, const Tile& tile) const {
    const Dim3 block = tile.block(layout);
    const Affinity& affinity = call.affinity;
    const i64 kinds = kinds_of(call);
    const i64 room = resident_blocks(layout, tile, kinds) * m_context.gpu.multiprocessors;
    const i64 teams = smaller(ceil_div(affinity.sample_rows, block.y),
                              larger(room / tile.team_size / affinity.samples, 1));
    void* partials = nullptr;
    if (has_column_sums(call)) {
      partials = partials_for(call, partial_bytes(call, teams, kinds));
      if (partials == nullptr) {
        return;
      }
    }
    const char* kernel = tile.team_size == 2 ? "norm::paired_backward" : "norm::backward";
    KernelName name = fast_name(kernel, affinity, layout);
    name << tile.packs << tile.kept << tile.threads << call.from_output;
    add_further_types(name, layout);
    const LaunchShape shape{
        {static_cast<u32>(teams * tile.team_size), static_cast<u32>(affinity.samples)},
        block,
        column_sum_bytes(layout, tile, kinds)};

    const bool prefetches =
        has_large_cache(m_context.gpu) && (affinity.centered || !tile.crowds_cache());
    if (launch(name, shape, call, partials, prefetches)) {
      add_partials(call, partials, teams, kinds);
    }
  }

  void stream_backward(const Backward& call, bool aligned) const {
    const i64 chunks = ceil_div(call.width, k_chunk);
    const Dim3 block = block_for(smaller(chunks, k_warp), 1, k_column_threads);
    const i64 column_blocks = ceil_div(chunks, block.x);
    const i64 samples = call.affinity.samples;
    const i64 parts =
        smaller(ceil_div(call.affinity.sample_rows, block.y),
                ceil_div(8L * m_context.gpu.multiprocessors, column_blocks * samples));
    char* partials = nullptr;
    char* residuals = nullptr;
    if (has_column_sums(call)) {
      const i64 bytes = partial_bytes(call, parts, 2);
      partials = static_cast<char*>(partials_for(call, bytes + call.rows * size_of(m_real)));
      if (partials == nullptr) {
        return;
      }
      residuals = partials + bytes;
    }

    KernelName rows_name("norm::stream_backward");
    rows_name << m_real;
    const LaunchShape rows_shape = row_grid(call.rows, streaming_block(call.width));
    if (!launch(rows_name, rows_shape, call, aligned, residuals) || partials == nullptr) {
      return;
    }
    KernelName columns_name("norm::stream_columns");
    columns_name << m_real;
    const Dim3 grid{static_cast<u32>(column_blocks), static_cast<u32>(parts),
                    static_cast<u32>(samples)};
    if (launch(columns_name, {grid, block, bytes_to_add(block, 2L * k_chunk)}, call, aligned,
               residuals, partials)) {
      add_partials(call, partials, parts, 2);
    }
  }

  i64 partial_bytes(const Backward& call, i64 parts, i64 kinds) const {
    return call.affinity.samples * parts * kinds * call.width * size_of(m_real);
  }

  void add_partials(const Backward& call, const void* partials, i64 parts, i64 kinds) const {
    if (!has_column_sums(call)) {
      return;
    }
    const Dim3 block{k_warp, static_cast<u32>(smaller(
                                 power_of_two_from(ceil_div(parts, k_parts_in_flight)), 32))};
    const Dim3 grid{static_cast<u32>(ceil_div(call.width, k_warp)), static_cast<u32>(kinds),
                    static_cast<u32>(call.affinity.samples)};
    KernelName name("norm::add_partials");
    name << m_real;
    launch(name, {grid, block, bytes_to_add(block, 1)}, partials, static_cast<i32>(parts),
           call.width, call.dweight, call.dbias, call.gate);
  }

  const Context& m_context;
  bool m_is_fused;
  Type m_real;
  bool m_only_loads = false;
};

}  // namespace opkiln::norm::gpu
