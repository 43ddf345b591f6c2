// What NVRTC has built in, as far as a kernel's declaration can use it. With the headers beside
// this one, it lets a scan read CUDA source on a machine that has no CUDA.
#pragma once
#pragma clang system_header

#include <stddef.h>
#include <stdint.h>

#define __CUDACC__ 1
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define OPKILN_VECTORS(name, T)                        \
  struct name##1 { T x; };                             \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; };                       \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };

OPKILN_VECTORS(char, signed char)
OPKILN_VECTORS(uchar, unsigned char)
OPKILN_VECTORS(short, short)
OPKILN_VECTORS(ushort, unsigned short)
OPKILN_VECTORS(int, int)
OPKILN_VECTORS(uint, unsigned)
OPKILN_VECTORS(long, long)
OPKILN_VECTORS(ulong, unsigned long)
OPKILN_VECTORS(longlong, long long)
OPKILN_VECTORS(ulonglong, unsigned long long)
OPKILN_VECTORS(float, float)
OPKILN_VECTORS(double, double)

#define INFINITY __builtin_inff()
#define FLT_MAX __FLT_MAX__
#define INT_MAX __INT_MAX__

using uint = unsigned;

struct dim3 {
  unsigned x, y, z;
};

namespace std {
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::ptrdiff_t, ::size_t;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintptr_t;

template <bool, class T, class>
struct conditional {
  using type = T;
};
template <class T, class F>
struct conditional<false, T, F> {
  using type = F;
};
template <bool B, class T, class F>
using conditional_t = typename conditional<B, T, F>::type;
}  // namespace std

namespace cuda {
namespace std = ::std;
}
