// The vocabulary of element-wise rules over lists of tensors, shared by host and device code.
//
// A rule is a plain struct of options. For each tensor, a driver calls `prepare<S>(position)` to
// get a step with coefficients of type S (float or double), and applies that step to the elements.
// One step serves GPU threads and CPU vectors, because it is a template over the value type.
#pragma once

#include <opkiln/op.h>

#if defined(__CUDACC__) || defined(__CUDA__)
#include "device.cuh"
#define OPKILN_RULE OPKILN_DEVICE
#else
#include "simd.h"
#define OPKILN_RULE OPKILN_INLINE
#endif

namespace opkiln {

#if defined(__CUDACC__) || defined(__CUDA__)
// Exact ones would take a GPU as many instructions as all the rest of Adam.
OPKILN_RULE float root(float x) { return fast_sqrt(x); }
OPKILN_RULE float quotient(float a, float b) { return fast_divide(a, b); }
OPKILN_RULE double root(double x) { return sqrt(x); }
#else
using simd::bit_cast;

template <class V>
OPKILN_RULE V root(V x) {
  return __builtin_elementwise_sqrt(x);
}
#endif

template <class V>
OPKILN_RULE V quotient(V a, V b) {
  return a / b;
}

enum class Format : u8 { none, float32, bfloat16, float16, float64, int32, int64 };

OPKILN_RULE int bytes_of(Format format) {
  if (format == Format::bfloat16 || format == Format::float16) {
    return 2;
  }
  return format == Format::float32 || format == Format::int32 ? 4 : 8;
}

// Counters, flags and norms: 32- or 64-bit numbers on the device that the rule runs on.
struct Numbers {
  void* data;
  Format format;

  OPKILN_RULE bool exist() const { return format != Format::none; }

  OPKILN_RULE double get(i64 index = 0) const {
    switch (format) {
      case Format::float32:
        return static_cast<const float*>(data)[index];
      case Format::int32:
        return static_cast<const i32*>(data)[index];
      case Format::int64:
        return static_cast<double>(static_cast<const i64*>(data)[index]);
      default:
        return static_cast<const double*>(data)[index];
    }
  }

  // Does nothing if the caller gave no tensor.
  OPKILN_RULE void set(double value, i64 index = 0) const {
    if (format == Format::float32) {
      static_cast<float*>(data)[index] = static_cast<float>(value);
    } else if (format == Format::float64) {
      static_cast<double*>(data)[index] = value;
    } else if (format == Format::int32) {
      static_cast<i32*>(data)[index] = static_cast<i32>(value);
    } else if (format == Format::int64) {
      static_cast<i64*>(data)[index] = static_cast<i64>(value);
    }
  }
};

// A number that is known now, or read when the kernel runs so that the host need not wait for it.
struct Scalar {
  union {
    double value;
    void* data;
  };
  Format format;  // Of `data`; none selects `value`.

  OPKILN_RULE double get() const {
    return format == Format::none ? value : Numbers{data, format}.get();
  }
};

OPKILN_RULE Scalar known(double value) { return {{value}, Format::none}; }

constexpr int k_max_operands = 7;

// What a tensor's coefficients depend on, beside the rule's options.
struct Position {
  i64 index;  // In the call's lists.
  double step_number;
};

// The tensors at one position of a call's lists, seen as flat memory.
struct Item {
  void* data[k_max_operands];
  Format formats[k_max_operands];  // An operand without one reads as zero and is not written.
  bool is_double;                  // Some operand is float64, so the arithmetic is too.
  i64 size;
  u32 modes;  // k_follows and k_dithers, where they have something to do.
  u32 salt;   // Sets its random bits apart from those of other tensors.
  Position position;
};

// A step's elements: one for each operand, then two terms that it hands to the reduction.
enum Term { k_first_term = k_max_operands, k_second_term, k_slots };

enum class Reduction : u8 {
  none,
  sum,
  largest,
  check,  // Only raises the call's flag if a first term is NaN.
};

struct Totals {
  double first;
  double second;
};

// NaN wins in both.
template <class V>
OPKILN_RULE V combine(Reduction reduction, V a, V b) {
  if (reduction != Reduction::largest) {
    return a + b;
  }
  // NOLINTNEXTLINE(misc-redundant-expression)
  return a > b ? a : (a == a ? b : a);
}

OPKILN_RULE Totals combine(Reduction reduction, Totals a, Totals b) {
  return {combine(reduction, a.first, b.first), combine(reduction, a.second, b.second)};
}

// NOLINTNEXTLINE(misc-redundant-expression)
OPKILN_RULE bool is_finite(double x) { return x - x == 0; }

// Sets of operands, as bits.
constexpr u32 k_p = 1, k_g = 2, k_copy = 4, k_unscaled = 8, k_m = 16, k_v = 32, k_extra = 64;

// Two ways to treat an optimizer's operands. They are numbered like operands, so that one set says
// all that a loop must serve.
// p is the master of `copy`. Where it does not round to that, `copy` was written since, and wins.
constexpr u32 k_follows = 128;
// The bfloat16 operands in k_dithered are rounded up or down at random, as dither.h describes.
constexpr u32 k_dithers = 256;
constexpr u32 k_dithered = k_p | k_m | k_v | k_extra;

// The operands of every optimizer. `copy` receives p as it was stored, in its own format.
struct Operand {
  enum Index { p, g, copy, unscaled, m, v, extra };
};

}  // namespace opkiln
