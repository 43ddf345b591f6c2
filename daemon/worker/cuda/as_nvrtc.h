// What NVRTC has built in, as far as a declaration can use it.
#pragma clang system_header

#define __CUDACC_RTC__ 1
#define __HOST_DEFINES_H__
#define __VECTOR_TYPES_H__

#include "keywords.h"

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

// opkiln_libc.h would spell these with a function that only NVRTC knows.
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define NULL __null

using size_t = unsigned long;
using ptrdiff_t = long;
using clock_t = long;
using uint = unsigned;
using cudaTextureObject_t = unsigned long long;
using cudaSurfaceObject_t = unsigned long long;

struct dim3 {
  unsigned x, y, z;
};
