// CUDA's math functions and intrinsics. The fast, approximate ones are exact here.
#pragma once

#define SHIM_UNARY(name)           \
  extern "C" float name##f(float); \
  extern "C" double name(double);  \
  inline float name(float x) { return name##f(x); }

#define SHIM_BINARY(name)                 \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return name##f(x, y); }

SHIM_UNARY(ceil)
SHIM_UNARY(cos)
SHIM_UNARY(erf)
SHIM_UNARY(exp)
SHIM_UNARY(exp2)
SHIM_UNARY(expm1)
SHIM_UNARY(fabs)
SHIM_UNARY(floor)
SHIM_UNARY(log)
SHIM_UNARY(log1p)
SHIM_UNARY(log2)
SHIM_UNARY(rint)
SHIM_UNARY(round)
SHIM_UNARY(sin)
SHIM_UNARY(sqrt)
SHIM_UNARY(tanh)
SHIM_UNARY(trunc)
SHIM_BINARY(copysign)
SHIM_BINARY(fmax)
SHIM_BINARY(fmin)
SHIM_BINARY(fmod)
SHIM_BINARY(pow)

extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return float(rsqrt(double(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }

inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }

template <class T>
T abs(T x) {
  return x < 0 ? -x : x;
}

// As with fmin and fmax, a NaN loses.
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
