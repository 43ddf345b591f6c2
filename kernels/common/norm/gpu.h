// Chooses a kernel and a launch shape for each call. Every name that this can produce must be among
// the variants in both ops' op.toml.
#pragma once

#include "arguments.h"

namespace opkiln::norm::gpu {

constexpr i64 k_warp = 32;
constexpr i64 k_pack_bytes = 16;
constexpr i64 k_static_shared_bytes = 1024;

// The template arguments of a resident kernel, which share.cuh explains.
struct Tile {
  i32 packs;
  i32 kept;
  i32 threads;
};

// Each list goes from narrow rows to wide ones, and ends with an empty tile.
constexpr Tile k_forward_tiles[] = {{1, 0, 1024}, {4, 0, 1024}, {8, 0, 1024}, {}};
constexpr Tile k_backward_tiles[] = {{2, 2, 512}, {4, 1, 512}, {8, 1, 512}, {16, 2, 512}, {}};
constexpr Tile k_unaligned_forward_tiles[] = {{8, 0, 1024}, {}};
constexpr Tile k_unaligned_backward_tiles[] = {{8, 8, 512}, {}};

class KernelName {
 public:
  explicit KernelName(const char* name) { append("opkiln::norm::").append(name).append("<"); }

  KernelName& operator<<(const char* argument) { return append(argument).append(","); }
  KernelName& operator<<(bool flag) { return *this << (flag ? "true" : "false"); }

  KernelName& operator<<(Type type) {
    constexpr const char* k_names[] = {"opkiln::half", "opkiln::bfloat16", "float", "double"};
    return *this << k_names[static_cast<int>(type)];
  }

  __attribute__((noinline)) KernelName& operator<<(i32 number) {
    char digits[12] = {};
    char* first = digits + sizeof digits - 1;
    do {
      *--first = static_cast<char>('0' + number % 10);
      number /= 10;
    } while (number > 0);
    return *this << first;
  }

  const char* finish() {
    m_text[m_size - 1] = '>';
    m_text[m_size] = '\0';
    return m_text;
  }

 private:
  __attribute__((noinline)) KernelName& append(const char* text) {
    while (*text != '\0') {
      m_text[m_size++] = *text++;
    }
    return *this;
  }

  char m_text[128];
  int m_size = 0;
};

template <class... Arrays>
bool start_at_packs(const Arrays&... arrays) {
  return (reinterpret_cast<u64>(arrays.data) | ...) % k_pack_bytes == 0;
}

inline i64 power_of_two_from(i64 value) {
  return value <= 1 ? 1 : 2L << (63 - __builtin_clzl(value - 1));
}

// A block for rows of `items`, of which each thread takes `share` if the row needs whole warps. It
// has as many rows as fit in `threads`.
inline Dim3 block_for(i64 items, i64 share, i64 threads) {
  const i64 x =
      items <= k_warp ? power_of_two_from(items) : ceil_div(items, k_warp * share) * k_warp;
  return {static_cast<u32>(x), static_cast<u32>(power_of_two_from(threads / x / 2 + 1))};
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
    if (call.x.type == call.y.type && layout.resident) {
      for (const Tile* tile = layout.elements > 1 ? k_forward_tiles : k_unaligned_forward_tiles;
           tile->packs > 0; ++tile) {
        const Dim3 block = block_for(layout.packs, tile->packs, 128);
        if (is_built(layout, *tile) && block.x <= (tile->packs == 1 ? k_warp : tile->threads)) {
          KernelName name = resident_name("forward", layout);
          name << tile->packs << tile->threads;
          m_context.launch(name.finish(), row_grid(call.rows, block), call);
          return;
        }
      }
    }
    KernelName name("stream_forward");
    name << m_centered << m_real;
    m_context.launch(name.finish(), row_grid(call.rows, streaming_block(call.width)), call,
                     aligned && call.width % k_chunk == 0);
  }

  void backward(const Backward& call) const {
    if (call.rows == 0) {
      add_partials(call, nullptr, 0);
      return;
    }
    const Array bias = call.from_output ? call.bias : Array{};
    const bool aligned = start_at_packs(call.dy, call.saved, call.dx, call.weight, bias);
    const Layout layout = layout_of(call.dy.type, call.weight, bias, call.width, aligned);
    if (call.dy.type == call.saved.type && call.dy.type == call.dx.type && layout.resident) {
      for (const Tile* tile = layout.elements > 1 ? k_backward_tiles : k_unaligned_backward_tiles;
           tile->packs > 0; ++tile) {
        if (try_resident_backward(call, layout, *tile)) {
          return;
        }
      }
    }
    stream_backward(call, aligned && call.width % k_chunk == 0);
  }

 private:
  struct Layout {
    Type activations;
    Type parameters;
    i32 elements;   // In a pack.
    i64 packs;      // In a row.
    bool resident;  // Whether resident kernels exist for these types.
  };

  Layout layout_of(Type type, const Array& weight, const Array& bias, i64 width,
                   bool aligned) const {
    const Type of_bias = bias.data != nullptr ? bias.type : type;
    const Type parameters = weight.data != nullptr ? weight.type : of_bias;
    const i64 widest = k_pack_bytes / size_of(type);
    const i64 elements = aligned && width % widest == 0 ? widest : 1;
    const bool resident = m_real == Type::float32 &&
                          (bias.data == nullptr || of_bias == parameters) &&
                          (parameters == type || parameters == Type::float32);
    return {type, parameters, static_cast<i32>(elements), width / elements, resident};
  }

  // Rare combinations go to the streaming kernels, which keeps the variants few.
  static bool is_built(const Layout& layout, const Tile& tile) {
    if (layout.parameters != layout.activations) {
      return tile.packs <= 4;
    }
    return tile.packs <= 8 || layout.activations == Type::float32;
  }

  KernelName resident_name(const char* kernel, const Layout& layout) const {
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

  // False if the tile does not fit the call or the GPU.
  bool try_resident_backward(const Backward& call, const Layout& layout, const Tile& tile) const {
    const bool in_registers = tile.kept == tile.packs;
    const Dim3 block = block_for(layout.packs, tile.packs, in_registers ? 256 : 1);
    const i64 pack_sums = m_kinds * layout.elements;
    const i64 shared_bytes = in_registers
                                 ? bytes_to_add(block, tile.packs * pack_sums)
                                 : (tile.packs - tile.kept) * pack_sums * block.x * size_of(m_real);
    const i64 blocks_per_multiprocessor =
        smaller(tile.threads / (block.x * block.y),
                m_context.gpu.max_shared_bytes / (shared_bytes + k_static_shared_bytes));
    if (blocks_per_multiprocessor == 0 || !is_built(layout, tile) ||
        (call.from_output && (layout.elements == 1 || tile.packs > 4))) {
      return false;
    }
    const i64 blocks = smaller(ceil_div(call.rows, block.y),
                               blocks_per_multiprocessor * m_context.gpu.multiprocessors);
    void* partials = nullptr;
    if (has_column_sums(call)) {
      partials = m_context.workspace(partial_bytes(call, blocks));
      if (partials == nullptr) {
        return true;
      }
    }
    KernelName name = resident_name("backward", layout);
    name << tile.packs << tile.kept << tile.threads << call.from_output;
    const LaunchShape shape{{static_cast<u32>(blocks)}, block, static_cast<u32>(shared_bytes)};
    if (m_context.launch(name.finish(), shape, call, partials)) {
      add_partials(call, partials, blocks);
    }
    return true;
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
          static_cast<char*>(m_context.workspace(partial_bytes(call, parts) + residual_bytes));
      if (partials == nullptr) {
        return;
      }
      residuals = m_centered ? partials + partial_bytes(call, parts) : nullptr;
    }

    KernelName rows_name("stream_backward");
    rows_name << m_centered << m_real;
    const LaunchShape rows_shape = row_grid(call.rows, streaming_block(call.width));
    if (!m_context.launch(rows_name.finish(), rows_shape, call, aligned, residuals) ||
        partials == nullptr) {
      return;
    }
    KernelName columns_name("stream_columns");
    columns_name << m_centered << m_real;
    const LaunchShape columns_shape{{static_cast<u32>(column_blocks), static_cast<u32>(parts)},
                                    block,
                                    bytes_to_add(block, m_kinds * k_chunk)};
    if (m_context.launch(columns_name.finish(), columns_shape, call, aligned, residuals,
                         partials)) {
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
    const Dim3 block{k_warp, static_cast<u32>(smaller(power_of_two_from(parts / 16), 32))};
    const Dim3 grid{static_cast<u32>(ceil_div(call.width, k_warp)), static_cast<u32>(m_kinds)};
    KernelName name("add_partials");
    name << m_real;
    m_context.launch(name.finish(), {grid, block, bytes_to_add(block, 1)}, partials,
                     static_cast<i32>(parts), call.width, call.dweight, call.dbias);
  }

  const Context& m_context;
  bool m_centered;
  i64 m_kinds;  // Of sums for each column: the weight's gradient, and the bias's.
  Type m_real;
};

}  // namespace opkiln::norm::gpu
