// Base classes that only name types. Thrust 3, which came with CUDA 13, has removed them.
#pragma once

#include <thrust/functional.h>

#if THRUST_MAJOR_VERSION >= 3

THRUST_NAMESPACE_BEGIN

template <class Argument, class Result>
struct unary_function {
  using argument_type = Argument;
  using result_type = Result;
};

template <class First, class Second, class Result>
struct binary_function {
  using first_argument_type = First;
  using second_argument_type = Second;
  using result_type = Result;
};

THRUST_NAMESPACE_END

#endif
