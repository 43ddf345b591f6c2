// What a kernel's library and the executor see of each other. It includes nothing, since every
// kernel is compiled with it.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

// The executor sets these before it resumes a thread.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

using Bits = unsigned long long;

constexpr unsigned k_warp_size = 32;

// NaN in every float format. Uninitialised memory and undefined results are made of it.
constexpr unsigned char k_poison = 0xff;

// The library's own copy of a __device__ or __constant__ variable.
struct Variable {
  void* address;
  Bits size;
};

struct Kernel {
  void (*run)(void* const* arguments);
  unsigned parameter_count;
  const unsigned* parameter_sizes;
  unsigned char* static_shared_begin;
  unsigned char* static_shared_end;
  const Variable* variables;
};

struct Exchange {
  unsigned lanes;  // Those that took part.
  Bits values[k_warp_size];
};

struct Tally {
  int threads;
  int votes;
};

// Waits for the lanes in `mask`. The result is valid until this thread next waits.
const Exchange& exchange(unsigned mask, Bits value);

// Waits for the block, all of which must come from the same source line.
Tally barrier(bool vote, int line);

unsigned lane();
void* dynamic_shared();
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

}  // namespace shim
