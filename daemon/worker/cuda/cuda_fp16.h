#pragma once
#pragma clang system_header

struct __half {
  unsigned short bits;
};
struct __align__(4) __half2 {
  __half x, y;
};
using half = __half;
using half2 = __half2;
